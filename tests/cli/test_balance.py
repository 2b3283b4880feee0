"""`pymmperf balance`: its figures, the files it reads, and what it refuses."""

import gzip
import itertools
import sys
import warnings
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest

from pymmperf.cli import main
from pymmperf.cli.size_lists import read_size_list

SMALL = "--ranks", 2, "--per-rank", 2, "--steps", 3


@pytest.fixture
def save(tmp_path):
    def write(content):
        path = tmp_path / "sizes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def output(capsys):
    def run(*arguments):
        assert main(["balance", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["balance", *map(str, arguments)]) == 1
        printed = capsys.readouterr()
        assert printed.out == "" and printed.err.count("\n") == 1
        return printed.err

    return run


def table(printed):
    """Ranks, steps, before, after, best, speed-up and percent moved."""
    lines = printed.split("\n\n")[1].splitlines()[1:]
    return [[float(cell.replace(",", "").rstrip("x%")) for cell in line.split()] for line in lines]


def test_the_figures_match_an_enumeration_of_all_steps(save, output):
    """Two ranks of two items, each 10 or 30 long: 16 equally likely steps, each solved by trying every plan."""
    sums = np.zeros(6)
    for lengths in map(np.array, itertools.product([10, 30], repeat=4)):
        costs, owners = lengths + lengths**2 / 20, np.array([0, 0, 1, 1])
        plans = map(np.array, itertools.product([0, 1], repeat=4))
        after, moved = min((np.bincount(plan, costs).max(), lengths[plan != owners].sum()) for plan in plans)
        mean = costs.sum() / 2
        sums += mean, np.bincount(owners, costs).max(), after, max(mean, costs.max()), moved, lengths.sum()
    mean, before, after, best, moved, rows = sums
    printed = output(save("length\n10\n30\n"), "--ranks", 2, "--per-rank", 2, "--steps", 3000, "--quadratic", "1/20")
    (row,) = table(printed)
    assert row[:6] == pytest.approx([2, 3000, before / mean, after / mean, best / mean, before / after], abs=0.012)
    assert row[6] == pytest.approx(100 * moved / rows, abs=1)
    assert "encoder only, exchange time not counted" in printed.splitlines()[-1]


@pytest.mark.parametrize("options, large", [((), 15360), (("--quadratic", 0), 7680)])
def test_one_item_a_rank_cannot_be_improved(save, output, options, large):
    """A quarter of the ranks hold the large item."""
    (row,) = table(output(save("3840\n3840\n3840\n7680\n"), "--ranks", 16384, "--per-rank", 1, "--steps", 4, *options))
    ratio = large / (0.25 * large + 0.75 * (3840 if options else 5760))
    assert row == pytest.approx([16384, 4, ratio, ratio, ratio, 1, 0], abs=0.01)


def test_equal_items_at_the_largest_scale(save, output):
    assert table(output(save("640,480\n"), "--ranks", 16384, "--per-rank", 16)) == [[16384, 8, 1, 1, 1, 1, 0]]


def test_a_row_depends_on_the_seed_but_not_on_other_rows(save, output, backend):
    common = save("\n".join(str(n * n) for n in range(60))), "--per-rank", 3, "--steps", 5
    rows = table(output(*common, "--ranks", "1,8", "64,512", 8))
    assert [row[0] for row in rows] == [1, 8, 64, 512] and rows[0][2:] == [1, 1, 1, 1, 0]
    assert table(output(*common, "--ranks", 64)) == [rows[2]] != table(output(*common, "--ranks", 64, "--seed", 1))


@pytest.mark.parametrize(
    "options, spread",
    [
        ((), "1,564 to 4,900"),  # 23 × 17 cells, and 100 × 100 shrunk to 35 × 35.
        (("--cell-size", 16, "--patches-per-cell", 1, "--max-cells", 50000), "1,200 to 30,625"),
        (("--max-cells", 99), "324 to 352"),  # 9 × 9 and 11 × 8.
    ],
)
def test_images_become_patches(save, output, options, spread):
    printed = output(save("W,H\n640,480\n2800,2800\n"), *SMALL, *options)
    assert f"2 images from 'W' and 'H'; {spread} patches" in printed


@pytest.mark.parametrize(
    "content",
    [
        b"width,height\n640,480\n28,1024\n",
        b"6.4E+02,480\r28,1024",
        b"640 480\n 28  1024\n",
        b'\xef\xbb\xbf"Width (px)"; "Height (px)"\r\n640,0; 480\r\n;\r\n28;1024\r\n',
        "width\theight\n640\t480\n28\t1024\n".encode("utf-16"),
        b"Our images\n\n# exported\nfile,height,width\ncaf\xe9.png,480,640.0\nfile,height,width\nb.png,1024,28\n",
        "640,0;480,0\n28,0;1024,0\n",
        "Image width and height\n640,480\n28,1024\n",
        "Width, height and name\nRows,2\nname,imageHeight,imageWidth\na,480,640\nb,1024,28\n",
        "sep=;\nwidth;height;time (h);caption_length\npx;px;h;\n640 px;480;1,5;7\n28;1 024;2,5;8\n",
        "# height width\n4.800000000000000000e+02 640.000000\n1024 28\n",
        "#,width,height\n#1,640,480\n# 2,1,1\n#3,28,1024\n",
        "width,height\r\r\n640,480,,\r\r\n\ufeffheight,width\n1024,28\n",
        '```csv\ncaption,width,height\n"a\n1,2,3",640,480\nb\u2028\0c,28,1024\n```\n',
        "| width | height |\n|---|--:|\n| 640 | 480 |\n| 28 | 1024 |\n",
    ],
)
def test_image_sizes_as_people_save_them(save, content):
    assert read_size_list(save(content)).sizes.tolist() == [[640, 480], [28, 1024]]


@pytest.mark.parametrize(
    "content",
    [
        "512\n0\n1200000\n",
        "Our clips, May 2024\n\nsize\n512\n0\n1.200.000\n",
        "Token lengths\nseq len\n512\n0\n1_200_000\n",
        ",Seq_Len\n0,512\n1,0\n2,1200000\n",
        'id\tnumFrames\tnote\n1\t512\ta, b\n2\t0\n3\t1200000\t5" wide\n',
        pytest.param(f"text,token_count\n{'word ' * 30000},512\n,0\nlength,1200000\n", id="long text"),
    ],
)
def test_lengths_as_people_save_them(save, content):
    assert read_size_list(save(content)).sizes.tolist() == [[512], [0], [1200000]]


@pytest.mark.parametrize(
    "content",
    [
        'prompt,len\n"# Task",512\n"#tag",0\n"# Title\n\nText",1200000\n',
        'len\ttext\n512\t"Hi," he said\n0\t"a\nb"\n1200000\tc"\n',
        '# it is 5" wide, "a\ntext,len\na b c d,512\ne f g h,0\ni j k l,1200000\n',
        "name|len\n\xe9|512\n\xfc|0\n\xdf|1200000\n".encode("cp1252"),
        "name|len\n、|512\n図|0\n像|1200000\n\x1a".encode("shift_jis"),
        "len\tbox\n512\t[1, 2, 3, 4]\n0\t[1, 2, 3, 4]\n1200000\t[1, 2, 3, 4]\n",
        "len\n512\n0\n1200000\n".encode("utf-32"),
    ],
)
def test_text_beside_the_sizes_loses_no_row(save, content):
    assert read_size_list(save(content)).sizes.tolist() == [[512], [0], [1200000]]


@pytest.mark.parametrize(
    "content, quoted, unquoted",
    [
        ('text\tlen\n"a\t1\nb\t2\nc"\t3\n', [3], [1, 2, 3]),
        ('len,text\n1,"a\n2,b\nlen,text\n3,c"\n4,d\n', [1, 4], [1, 2, 3, 4]),
        ('a\tlen\tb\tid\n"a\t5\tb"\t7\n', [7], [5]),
    ],
)
def test_stray_quotes_need_a_choice(save, refusal, output, content, quoted, unquoted):
    assert "line 2: the quotes here" in refusal(save(content), *SMALL)
    assert read_size_list(save(content), quotes=True).sizes[:, 0].tolist() == quoted
    assert read_size_list(save(content), quotes=False).sizes[:, 0].tolist() == unquoted
    assert f"{len(unquoted)} lengths" in output(save(content), *SMALL, "--no-quotes")


def test_skipped_lines_that_hold_numbers_are_listed(save, output):
    printed = output(save("Rows,3\n# note\nprompt,len\n# Task,5\n#a,b,6\nc,7\n"), *SMALL)
    assert "1 lengths" in printed and "Skipped as titles or comments: line 1, 4, 5." in printed
    assert "Skipped" not in output(save("Sizes\n# note\nprompt,len\nc,7\n"), *SMALL)


def test_a_grid_of_patches_is_read_as_the_refusal_advises(save, output, refusal):
    path = save("grid_h,grid_w\n4,6\n100,200\n")
    advice = refusal(path, *SMALL).partition("also pass")[2].split()
    assert "24 to 20,000 patches" in output(path, *SMALL, "--width-column", 2, "--height-column", 1, *advice)


def test_the_separator_can_be_chosen(save, output):
    assert "5 to 6 rows" in output(save("a,b,c;len\nd,e,f;5\ng,h,i;6\n"), *SMALL, "--separator", "semicolon")


def test_control_characters_are_shown_escaped(tmp_path, output, refusal, capsys):
    path, shown = tmp_path / "图\x1b[2J\n\u202e.csv", "图\\x1b[2J\\n\\u202e.csv"
    assert shown in refusal(path, *SMALL)
    path.write_text("len\x1b\n5\n")
    assert shown in refusal(path, *SMALL, "--cell-size", 2)
    assert shown in refusal(path, *SMALL, "--plot", path / "gain.svg")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        printed = output(path, *SMALL, "--plot", tmp_path / "gain.svg")
    assert shown in printed and "\x1b" not in printed
    ElementTree.parse(tmp_path / "gain.svg")
    assert shown in (tmp_path / "gain.svg").read_text(encoding="utf-8")
    with pytest.raises(SystemExit):
        main(["info", str(path)])
    assert shown in capsys.readouterr().err


def test_a_file_of_many_blocks(save, refusal):
    content = "name,length\r\n" + "".join(f'"a\r\nb",{n}\r\n' for n in range(20000))
    assert read_size_list(save(content)).sizes[:, 0].tolist() == list(range(20000))
    assert "line 40002:" in refusal(save(content + "c,x\r\n"), *SMALL)


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "holds no image sizes"),
        ("width,height\n", "holds no image sizes"),
        ("width,height\n1,2\n3\n", "line 3: expected a positive whole number of pixels, such as 1024, in column 2"),
        ("width,height\n-1,2\n", "line 2: expected a positive"),
        ("width,height\n0,2\n", "line 2: expected a positive"),
        ("width;height\n1.000;2\n", "line 2: '1.000' is ambiguous"),
        ("1.000\n2\n", "line 1: '1.000' is ambiguous"),
        ("width,height\n#N/A,2\n", "got '#N/A'"),
        ("width,height\n####,2\n", "got '####'"),
        ("NaN\n5\n", "line 1: expected a length"),
        ("len\n\n2.5\n", "line 3: expected a length"),
        ("len\n1e999\n", "line 2: '1e999' is too large"),
        ("1,640,480\n", "line 1: more than two columns need a header"),
        ("0,70\n1,80\n2,90\n", "line 1: the first column counts the rows"),
        ("length\n512\n1,024\n", "line 3: 2 cells where the list has 1"),
        ("name,width,height\na,1,640,480\n", "line 2: 4 cells where the list has 3"),
        ("width height depth\n1 2 3\n1 2 3\n2 3\n", "line 4: only 2 of 3 cells"),
        ('len,text\n1,"a\n2,b\n3,"c\n', "line 2: a quote opens here"),
        ("name,len\na,1\nTotal,1\n", "line 3: 'Total' looks like a summary"),
        ("640,480\nwidth,height\n1,2\n", "line 2: expected a positive"),
        ("width,height,bbox_width\n1,2,3\n", "line 1: several columns could be the width"),
        ("tokens,frames\n1,2\n", "line 1: several columns could be the length"),
        ("width,height,num_frames\n1,2,3\n", "line 1: both the image size and 'num_frames'"),
        ("grid_h,grid_w\n4,6\n", "line 1: 'grid_w' does not look like a size in pixels"),
        ("latentWidth,latentHeight\n4,6\n", "'latentWidth' does not look like"),
        ("width (cm),height (cm)\n4,6\n", "'width (cm)' does not look like"),
        ("len\npx\n4\n", "line 2: expected a length"),
        ('prompt,len\n"#tag",x\nb,2\n', "line 2: expected a length"),
        ("width\n640\n", "line 1: no height column"),
        ("Breite;Höhe\n1;2\n", "line 1: no columns for width and height, or length, in 'Breite', 'Höhe'"),
        ("len\n0\n0\n", "is 0"),
        ('{"width": 1, "height": 2}\n', "looks like JSON"),
        (gzip.compress(b"width,height\n1,2\n", mtime=0), "not a text file"),
    ],
)
def test_bad_lists_name_the_line_and_the_cause(save, refusal, content, message):
    assert message in refusal(save(content), *SMALL)


@pytest.mark.parametrize(
    "content, options, understood",
    [
        ("Höhe;Breite\n28;56\n", ("--width-column", "breite", "--height-column", "HÖHE"), "'Breite' and 'Höhe'; 8 to"),
        ("width,height,box_width\n28,28,84\n", ("--width-column", "box_width"), "'box_width' and 'height'; 12 to"),
        ("width,height,tokens\n28,28,9\n", ("--length-column", "tokens"), "'tokens'; 9 to"),
        ("len,len\n8,9\n", ("--length-column", 2), "'len'; 9 to"),
        ("a,b,c\n1,2,9\n", ("--length-column", 3), "column 3; 9 to"),
        ("a.png,28,56\n", ("--width-column", 2, "--height-column", 3), "column 2 and column 3; 8 to"),
    ],
)
def test_columns_can_be_chosen(save, output, content, options, understood):
    assert understood in output(save(content), *SMALL, *options)


@pytest.mark.parametrize(
    "options, message",
    [
        (("--ranks", 16385), "at most 16,384"),
        (("--ranks", 16384, "--per-rank", 1000), "16,384,000 items a step"),
        (("--ranks", 16384, "--per-rank", 16, "--steps", 2000), "--steps must be at most 1,024"),
        (("--length-column", "size"), "line 1: no column is named 'size'; found 'id', 'len'"),
        (("--length-column", 3), "line 1: no column '3'"),
        (("--length-column", 2, "--width-column", 1), "cannot be combined"),
        (("--width-column", 1, "--height-column", "id"), "a column each"),
        (("--cell-size", 14), "--cell-size is for images"),
        (("--plot", "gain.txt"), ".png, .svg or .pdf"),
        (("--plot", "no/such/gain.png"), "there is no folder"),
    ],
)
def test_impossible_requests_are_refused_before_any_work(save, refusal, options, message):
    assert message in refusal(save("id,len\n1,2\n"), *SMALL, *options)


@pytest.mark.parametrize(
    "option, value",
    [
        *(("--ranks", value) for value in ("0", "8,x", ",", "16,384", "12,288", "1,536", "8,1,000")),
        *(("--quadratic", value) for value in ("nan", "-1", "1/0")),
        *(("--per-rank", "1.5"), ("--steps", "0"), ("--seed", "-1")),
    ],
)
def test_malformed_options(capsys, option, value):
    with pytest.raises(SystemExit, match="2"):
        main(["balance", "sizes.csv", *map(str, SMALL), option, value])
    assert f"argument {option}: " in capsys.readouterr().err


def test_paths_that_are_no_lists(tmp_path, refusal):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    assert "save a workbook as CSV" in refusal(tmp_path / "book.xlsx", *SMALL)
    assert "No such file" in refusal(tmp_path / "missing.csv", *SMALL)
    assert "Is a directory" in refusal(tmp_path, *SMALL)


@pytest.mark.parametrize("suffix, start", [("PNG", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_the_plot(save, output, tmp_path, suffix, start):
    sizes, plot = save("1\n5\n90\n").rename(tmp_path / "$a_$.csv"), tmp_path / f"gain.{suffix}"
    (row,) = table(output(sizes, *SMALL, "--plot", plot))
    assert plot.read_bytes().startswith(start)
    assert suffix != "svg" or f"{row[5]:.2f}×" in plot.read_text(encoding="utf-8")


def test_only_the_plot_needs_matplotlib(save, output, refusal, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    output(save("1\n"), *SMALL)
    assert "needs matplotlib" in refusal(save("1\n"), *SMALL, "--plot", tmp_path / "gain.png")
