"""`pymmperf estimate`, against what the profiler, autograd and the real processors count."""

import base64
import gzip
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torch.distributed as dist
import transformers
from PIL import Image

from bench.image_sizes import synthetic_sizes
from bench.tokens import estimate as comparison
from bench.tokens import files, job
from bench.tokens.work import executed_work, mark_parts
from pymmperf import cli
from pymmperf._utils.versions import load_image_text_processor
from pymmperf.cli.estimate.costs import Costs, Training
from pymmperf.cli.estimate.data_set import read_data_set
from pymmperf.cli.estimate.files import DataFile
from pymmperf.cli.estimate.model import describe_model, load_config
from pymmperf.cli.estimate.records import Turn
from pymmperf.cli.estimate.samples import Picture, Sample, Sizer, pack
from pymmperf.cli.estimate.steps import Job, Simulation
from tests.support import stock_models
from tests.support.ranks import on_ranks

WIDE, TALL = Picture(7, 6, 1, 4, 6), Picture(9, 8, 1, 8, 4)
# Three words of a question, two of an answer, and its end.
EXPECTED = [Sample((13,), 3, (WIDE,)), Sample((6,), 3), Sample((22,), 3, (WIDE, TALL))]
IMAGES = [["wide.png"], [], ["wide.png", "tall é.jpg"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = files.write_model(tmp_path_factory.mktemp("estimate"), "7B")
    Image.new("RGB", (30, 20)).save(folder / "wide.png")
    Image.new("RGB", (20, 40)).save(folder / "tall é.jpg")
    (folder / "broken.png").write_text("<html>")
    files.write_data_set(folder / "job.json", job.draw_samples(128, synthetic_sizes()))
    return folder


@pytest.fixture(scope="module")
def read(folder):
    sizer = Sizer(load_image_text_processor(folder), load_config(folder), False, None)
    return lambda *paths, size=100: read_data_set(list(map(DataFile, paths)), sizer, folder, size, 0, False)


@pytest.fixture
def run(folder, capsys):
    def run(*options, data=folder / "job.json", model=folder, fails=False):
        usual = ["--model", model, "--data", data, "--ranks", 4, "--micro-batch", 4, "--steps", 8]
        assert cli.main(["estimate", *map(str, [*usual, *options])]) == fails
        printed = capsys.readouterr()
        return printed.err if fails else json.loads(printed.out) if "--json" in options else printed.out

    return run


def llava(images):
    turns = [{"from": "human", "value": "<image>\n" * len(images) + "a b c"}, {"from": "gpt", "value": "d e"}]
    return {"conversations": turns} | ({"image": images[0] if len(images) == 1 else images} if images else {})


def messages(content, **more):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "d e"}], **more}


def with_parts(part):
    return lambda images: messages([*map(part, images), {"type": "text", "text": "a b c"}])


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, records):
    path.write_text(as_lines(records))
    return path


@pytest.mark.parametrize(
    "schema",
    [
        llava,
        lambda images: {"conversations": llava([])["conversations"], "images": images, "system": "", "video": None},
        lambda images: messages("a b c" + "<image>" * len(images), images=images),
        lambda images: {"messages": json.dumps(messages("a b c")["messages"]), "images": images},
        lambda images: with_parts(lambda _: {"type": "image", "text": None})(images) | {"images": images},
        with_parts(lambda name: {"type": "image", "image": name}),
        with_parts(lambda name: {"type": "image_url", "image_url": {"url": f"file://{name}"}}),
        with_parts(lambda name: {"text": "", "image": name}),
        lambda images: messages("a b c", image_paths=images),
        lambda images: messages("".join(f"<img>{name}</img>\n" for name in images) + "a b c"),
        lambda images: {
            "messages": [{"role": "user", "content": "a b c", "images": images}, messages("")["messages"][1]]
        },
        lambda images: {"prompt": "a b c", "completion": [{"role": "assistant", "content": "d e"}], "images": images},
    ],
)
def test_every_schema_gives_the_same_samples(read, tmp_path, schema):
    assert read(write(tmp_path / "data", map(schema, IMAGES))).samples == EXPECTED


@pytest.mark.parametrize(
    "encode",
    [
        lambda records: json.dumps(records).encode(),
        lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode("utf-8-sig"),
        lambda records: json.dumps(records, ensure_ascii=False).encode("utf-16"),
        lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
        lambda records: ("\n" + as_lines(records).replace("\n", "\r\n\r\n")).encode("utf-16"),
        lambda records: b"".join(as_lines([record]).encode("utf-8-sig") for record in records).rstrip(),
        lambda records: gzip.compress(as_lines(records).encode()),
    ],
)
def test_every_form_of_json_gives_the_same_samples(read, tmp_path, encode):
    (path := tmp_path / "data").write_bytes(encode(list(map(llava, IMAGES))))
    assert read(path)[1:] == (3, EXPECTED, {})


def test_a_bad_first_or_last_line_hides_no_other(read, tmp_path):
    cut = '{"text": "中'.encode()[:-1]
    (path := tmp_path / "data").write_bytes(as_lines([[llava([])], *map(llava, IMAGES)]).encode() + cut)
    data = read(path)
    first, last = data.problems["malformed record"]
    assert data.samples == EXPECTED and "line 1: expected an object" in first and "line 5" in last and "UTF-8" in last


def test_embedded_images_and_a_draw_from_several_files(read, folder, tmp_path):
    def record(words):
        return messages("a " * words, images=[{"bytes": (folder / "wide.png").read_bytes(), "path": "gone.png"}])

    table = pyarrow.Table.from_pylist([record(words) for words in range(200)])
    pyarrow.parquet.write_table(table, first := tmp_path / "0.parquet", row_group_size=70)
    url = "data:image/png;base64," + base64.b64encode((folder / "wide.png").read_bytes()).decode()
    second = write(tmp_path / "1.jsonl", [messages("a " * words, images=[url]) for words in range(200, 250)])
    assert read(first, second, size=250).samples == [Sample((words + 10,), 3, (WIDE,)) for words in range(250)]
    drawn = read(first, second, size=40)
    lengths = [sample.lengths[0] for sample in drawn.samples]
    assert (drawn.records, drawn.read, len(set(lengths))) == (250, 40, 40) and lengths[0] < 50 and lengths[-1] > 210


def test_tokenized_records(read, tmp_path):
    ids = {"input_ids": [5] * 6}
    records = [
        ids | {"attention_mask": [1, 1, 1, 1, 0, 0], "labels": [-100, 5, 5, -100, 5, 5]},
        ids | {"seq_lengths": [4, 2], "completion_mask": [0, 0, 1, 1, 0, 1]},
        ids | {"position_ids": [0, 1, 0, 0, 1, 2]},
        ids | {"attention_mask": [1, 1, 2, 2, 2, 0]},
        {"text": "a b c"},
    ]
    expected = [Sample((4,), 2, (), 2), Sample((4, 2), 3), Sample((2, 1, 3), 6), Sample((2, 3), 5, (), 1)]
    assert read(write(tmp_path / "data", records)).samples == [*expected, Sample((3,), 3)]


def test_records_that_are_left_out_are_counted_and_named(run, folder, tmp_path):
    Image.new("1", (300, 1)).save(thin := tmp_path / "thin.png")
    bad = [
        (llava(["gone.png"]) | {"id": "x7"}, "missing image", "(id x7): there is no file"),
        (llava(["broken.png"]), "broken image", "broken.png has no header"),
        (llava(["https://example.invalid/a.png"]), "remote image", "is not downloaded"),
        (llava([str(thin)]), "refused by the processor", "aspect ratio"),
        (llava([]) | {"video": "a.mp4"}, "video or audio", "'video'"),
        ({"question": "a"}, "unknown schema", "found the keys ['question']"),
        ({"chosen": "a", "rejected": "b"}, "preference pair", "'chosen'"),
        (messages("<image>a"), "malformed record", "places for 1 images, but it names 0"),
        (messages(7), "malformed record", "a turn needs"),
        ({"messages": [{"role": "narrator", "content": ""}]}, "malformed record", "'narrator'"),
        ({"conversations": []}, "malformed record", "a list of turns"),
        ({"input_ids": [1], "labels": [1, 2]}, "malformed record", "2 of 'labels'"),
        ([1], "malformed record", "expected an object"),
    ]
    (path := tmp_path / "d.jsonl").write_text(as_lines([each[0] for each in bad] + [llava([])] * 20) + '{"cut')
    data = run("--json", "--image-root", folder, data=path)["data"]
    assert (data["records"], data["used"], sum(map(len, data["left_out"].values()))) == (34, 20, 14)
    for line, (_, kind, cause) in enumerate(bad, 1):
        assert any(each.startswith(f"d.jsonl, line {line}") and cause in each for each in data["left_out"][kind])
    assert "line 34: it is not JSON" in data["left_out"]["malformed record"][-1]
    printed = run("--image-root", folder, data=path)
    assert "Left out, malformed record: 7 of the 34" in printed and "and 4 more" in printed and "gone.png" in printed


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "there are no records"),
        (b'[{"text": "a"}, {"text"', "not valid JSON after 1 records"),
        (b'[\n{"text": "a"}\n]\n{"text": "b"}', "not valid JSON after 1 records"),
        (b"ARROW1\0\0", "expected Parquet"),
        (b'{"input_ids": [1], "pixel_values": [0]}', "before the processor"),
        (b"PAR1 cut short", "cannot read"),
        ('{"text": "é"}'.encode("cp1252"), "in UTF-8"),
        (gzip.compress(b'{"text": "a"}')[:-6], "cannot read"),
        (b'{"data": []}', "expected 'conversations' .* found the keys .'data'"),
        (json.dumps(llava(["gone.png"])).encode(), "only 0 of the 1 records .* --image-root"),
    ],
)
def test_a_file_that_cannot_be_used(read, tmp_path, content, message):
    (path := tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(path)


def test_bad_models_and_options(run, folder, tmp_path):
    assert "a folder with a config.json" in run(model=tmp_path, fails=True)
    transformers.GPT2Config().save_pretrained(tmp_path)
    assert "'gpt2'; expected one of the built-in families: Qwen2VL" in run(model=tmp_path, fails=True)
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    assert "cannot load the processor" in run(model=tmp_path, fails=True)
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    assert "cannot load the config" in run(model=tmp_path, fails=True)
    assert "it is a folder" in run(data=tmp_path, fails=True)
    assert "No such file" in run(data=tmp_path / "gone", fails=True)
    assert "--packing needs --max-length" in run("--packing", fails=True)
    assert "the limit is" in run("--micro-batch", 1 << 20, fails=True)


def test_the_report_advises_balance_tokens_for_padded_batches(run, tmp_path):
    result = run("--json", "--plot", tmp_path / "gain.svg")
    stock, *_, best = variants = list(result["variants"].values())
    assert all(sum(each["parts"].values()) * each["speed_up"] == pytest.approx(1) for each in variants)
    assert best["speed_up"] > 1.5 and best["activation_bytes"] < stock["activation_bytes"]
    assert result["format_version"] == 1 and "Waiting" in (tmp_path / "gain.svg").read_text()
    assert "    pymmperf.patch_model(model, balance_tokens=True)\n" in run()
    assert run("--json", "--accumulation", 8)["variants"]["balance_tokens"]["speed_up"] < best["speed_up"]
    small = run("--json", "--max-pixels", 1600, "--max-length", 64, "--labels", "all")["data"]
    assert small["tokens"]["max"] == 64 and small["truncated"] and small["used"] == 128
    assert small["label_share"] + small["image_token_share"] == pytest.approx(1)


def test_it_says_that_packed_text_gains_nothing(run, folder, tmp_path):
    transformers.LlamaConfig(num_hidden_layers=8, vocab_size=100).save_pretrained(tmp_path)
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    texts = write(tmp_path / "texts", [{"text": "a " * (5 + index % 50)} for index in range(400)])
    rows = write(tmp_path / "rows", [{"input_ids": [1] * 64, "seq_lengths": [n, 64 - n]} for n in range(1, 40)])
    for data, options in ((texts, ["--packing", "--max-length", 256]), (rows, [])):
        advice = run("--json", "--attention", "flash", *options, model=tmp_path, data=data)["advice"]
        assert advice["line"] == "pymmperf.patch_model(model)"
        assert any("balance_tokens would not pay" in note and "packed already" in note for note in advice["notes"])


def test_the_fused_loss_needs_an_fp32_gradient_only_for_several_chunks():
    model = describe_model("", transformers.LlamaConfig(num_hidden_layers=1))
    costs = Costs(model, Training("all", False, "sdpa", torch.bfloat16, False))
    assert costs.fused_bytes(np.array([100, 10**6])).tolist() == [100 * 32_000 * 2, 2**31 + 32_000 * 4096 * 4]


def test_packing_keeps_every_sample():
    rows = pack([Sample((n,), 1, (WIDE,) * (n == 3)) for n in (3, 7, 5, 5, 9)], 10)
    assert rows == [Sample((9,), 1), Sample((7, 3), 2, (WIDE,)), Sample((5, 5), 2)]


@pytest.mark.parametrize("family", ["qwen", "idefics3"])
def test_sizes_are_those_of_the_real_processor(folder, family):
    processor, config = load_image_text_processor(folder), load_config(folder)
    if family == "idefics3":
        tiles = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 8})
        processor.tokenizer.chat_template, processor.tokenizer.eos_token = None, "<|end|>"
        processor = transformers.Idefics3Processor(tiles, processor.tokenizer, image_seq_len=4)
        config = stock_models.tiny(family).config
        config.image_token_id = processor.image_token_id
    sizer = Sizer(processor, config, False, None)
    markers = "<image>" if family == "idefics3" else "<|vision_start|><|image_pad|>"
    for height, width in [(20, 30), (3, 4), (333, 71), (71, 333), (900, 700), (45, 44), (46, 44)]:
        (picture,) = sizer.of_chat([Turn("user", "a")], [(height, width)]).pictures
        batch = processor(text=[markers], images=[[Image.new("RGB", (width, height))]], return_tensors="pt")
        grid = batch["image_grid_thw"][0].tolist() if family == "qwen" else [batch["pixel_values"].shape[1], 4, 4]
        assert (picture.tokens, [*picture[2:]]) == (batch["input_ids"].shape[1], grid)


@pytest.mark.parametrize(
    "name", ["qwen2_vl", "qwen3_vl", "omni", "glm4v", "internvl", "llava", "smolvlm", "mistral3", "qwen3_moe"]
)
def test_a_familys_products_are_those_that_it_runs(name):
    model, rows = stock_models.tiny(name), []
    for module in model.modules():
        if isinstance(module, (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)):
            module.register_forward_hook(lambda module, _, y: rows.append(y.numel() * module.weight[0].numel()))
    batch = stock_models.make_batch(name, 0, images=1)
    model(**batch)
    described, tokens = describe_model(name, model.config), batch["input_ids"].numel()
    expected, encoder = tokens * (described.decoder.weights + described.head), described.encoder
    if encoder is not None:
        patches = int(batch["image_grid_thw"].prod()) if "image_grid_thw" in batch else 32 if name == "mistral3" else 16
        features = int((batch["input_ids"] == stock_models.IMAGE).sum())
        expected += patches * (encoder.blocks.weights + encoder.embedding) + features * encoder.projector
    else:  # The router and the two experts that each token takes are no modules of that kind.
        rows.append(tokens * 2 * (2 * 24 + 2 * 3 * 24 * 8))
    assert expected == pytest.approx(sum(rows), rel=0.03)  # A class token is one patch more.


@pytest.mark.parametrize("trains, checkpointing", [("all", False), ("all", True), ("lora", False)])
def test_the_work_and_the_activations_of_a_real_step(trains, checkpointing):
    model = mark_parts(job.make_model("7B"))
    batch = job.collate([job.Sample(0, ((8, 8),), 9, 20), job.Sample(1, (), 3, 2)])
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if trains == "lora":  # As good as adapters of a rank that is negligible.
        model.requires_grad_(False).enable_input_require_grads()
    costs = Costs(describe_model("", model.config), Training(trains, checkpointing, "sdpa", torch.float32, True))
    rows = [Sample((94,), 20, (Picture(65, 64, 1, 16, 16),)), Sample((5,), 2)]
    stock = Simulation(costs, Job(1, 2, 1)).run([rows])[1]["stock"]
    if trains == "lora":
        model.model.visual.forward = torch.no_grad()(model.model.visual.forward)
    assert stock.busiest == pytest.approx(sum(executed_work(lambda: model(**batch).loss.backward())), rel=0.01)

    saved, weights = {}, {each.untyped_storage().data_ptr() for each in model.parameters()}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    if trains == "all" and not checkpointing:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            model.model(**{name: x for name, x in batch.items() if name != "labels"})
        held = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
        assert stock.peak_bytes - costs.logit_bytes(2 * 94) == pytest.approx(held, rel=0.15)


@on_ranks(4)
def test_the_estimate_is_within_5_percent_of_the_counted_work_on_four_ranks():
    samples = job.draw_samples(8, synthetic_sizes())
    steps, by_rank = job.as_drawn(samples, 4, 2), [None] * 4
    dist.all_gather_object(by_rank, comparison.work_by_variant("3B", steps))
    if dist.get_rank() == 0:
        estimated = {name: x["busiest_over_useful"] for name, x in comparison.estimate("3B", samples, 4, 2).items()}
        counted = comparison.busiest_over_useful("3B", steps, by_rank)
        assert {name: estimated[name] for name in counted} == pytest.approx(counted, rel=0.05)
        assert counted["stock"] > 1.5 * counted["balance_tokens"]
