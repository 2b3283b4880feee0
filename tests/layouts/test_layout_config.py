"""Reading layouts from configs as people write them."""

from argparse import Namespace

import pytest

from pymmperf.layouts.config import read_layouts

EXPECTED = {"image_encoder": {"tp": 1, "cp": 2}, "text_decoder": {"tp": 4}}
JSON = '{"model": {"image_encoder": {"tp": 1, "cp": 2, "path": "a//b,}"},\n"text_decoder": {"tp": 4}}}'
YAML = """base: &base {tp: 1}
modules:
  - Image-Encoder:
      vision_encoder: {<<: *base, CP: '2'}
  - text_decoder: {tp: 4.0}
"""


@pytest.mark.parametrize(
    "name, content",
    [
        ("model.json", JSON.encode()),
        ("model.JSON", JSON.replace("\n", "\r\n").encode("utf-8-sig")),
        ("model.json", JSON.encode("utf-16")),
        ("model", JSON.replace("\n", " // caf\xe9\n/* a\nnote */").replace("4}", "4,}").encode("cp1252")),
        ("model.yaml", YAML.encode()),
        ("model.cfg", f"---\n{YAML}...\n".encode("utf-16")),
    ],
)
@pytest.mark.filterwarnings("ignore:the parallel sizes at base")
def test_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_layouts(tmp_path / name) == read_layouts(str(tmp_path / name)) == EXPECTED


def test_arguments_where_megatrons_options_describe_the_decoder():
    flat = Namespace(
        image_encoder_tp=1, image_encoder_cp=2, audio_encoder_tp=None, tensor_model_parallel_size=4, lr=0.1
    )
    model = {"image_encoder": {"tp": 1, "cp": 2}, "text_decoder": {"num_layers": 2}}
    nested = Namespace(mm=Namespace(model=model), tensor_model_parallel_size=4)
    nested.itself = nested
    assert read_layouts(flat) == read_layouts(nested) == EXPECTED
    assert read_layouts({"gpt_args": {"tensor_model_parallel_size": 4}, "model": model}) == EXPECTED


SIZES = {"tp": 2, "cp": 1, "pp": 1}


@pytest.mark.parametrize(
    "config, expected",
    [
        ({"depth": SIZES, "video_encoder": {"tp": 2}}, {"depth": SIZES, "video_encoder": {"tp": 2}}),
        ({"video_encoder": {"parallel": SIZES}, "t5_encoder": {"layers": 2}}, {"video_encoder": SIZES}),
        ({"model": {**SIZES, "imageEncoder": None}}, {"image_encoder": {}, "text_decoder": SIZES}),
        ({"image_encoder": {"tp_degree": 2, "context_parallel": False}}, {"image_encoder": {"tp": 2}}),
        ({"dp": 4, "image_encoder": {}}, {"image_encoder": {}, "text_decoder": {"dp": 4}}),
        ({"dp": 4, "text_decoder": {"tp": 2}}, {"text_decoder": {"tp": 2}}),
    ],
)
@pytest.mark.filterwarnings("ignore:depth has sizes")
def test_whose_the_sizes_are(config, expected):
    assert read_layouts(config) == {"text_decoder": {}, **expected}


@pytest.mark.parametrize(
    "config, pattern",
    [
        ({"text_decoder": {"tp_sz": 4}}, "text_decoder.tp_sz looks like a parallel size"),
        ({"text_decoder": {"parallel": {"tensor": 4}}}, "parallel.tensor looks like"),
        ({"text_decoder": {}, "sequence_parallel_size": 2}, "sequence_parallel_size looks like"),
        (Namespace(image_encoder_tp=1, decoder_tp=4), "decoder_tp looks like"),
        ({"llm": SIZES}, "if llm is the decoder"),
        ({"text_decoder": {}, "x\x1b_decoder": {"tp": 2}}, r"if x\\x1b_decoder is the decoder"),
        ({"sizes": {"text_decoder": 4}}, "names no dim"),
    ],
)
def test_what_may_be_a_size_and_is_not_read_is_reported(config, pattern):
    with pytest.warns(RuntimeWarning, match=pattern):
        assert read_layouts(config)["text_decoder"] == {}


@pytest.mark.filterwarnings("error")
def test_other_settings_pass_without_a_word(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "lr: {image_encoder: 1.0e-5}\nnote: a\nnote: b\naudio_encoder: whisper\nexpert_model_parallel_size: 8\n"
        "virtual_pipeline_model_parallel_size: 2\n"
        "image_encoder: {crop_size: 224, step_size: 2, tp_comm_overlap: true}\n"
        "text_decoder: {tp: 2, tp: 2, pipeline_num_layers: [4, 4], context_parallel_algo: ulysses}\n"
    )
    assert read_layouts(tmp_path / "a.yaml") == {"image_encoder": {}, "audio_encoder": {}, "text_decoder": {"tp": 2}}


def test_a_module_may_be_any_object():
    class Settings:
        def __init__(self):
            self.tp = 4

    assert read_layouts({"text_decoder": Settings()}) == {"text_decoder": {"tp": 4}}


def test_aliases_cannot_make_a_config_endless(tmp_path, monkeypatch):
    monkeypatch.setattr("pymmperf.layouts.config._MAX_ENTRIES", 1000)
    levels = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    (tmp_path / "a.yaml").write_text(f"a0: &a0 [1]\n{levels}")
    with pytest.raises(ValueError, match="more than 1,000 entries"):
        read_layouts(tmp_path / "a.yaml")


def test_sizes_that_no_module_takes_are_reported():
    with pytest.warns(RuntimeWarning, match="at model.vit belong to no module"):
        assert read_layouts({"model": {"vit": {"tp": 2}, "text_decoder": {}}}) == {"text_decoder": {}}


@pytest.mark.parametrize(
    "name, content, pattern",
    [
        ("a.json", '{\n"text_decoder": {"tp" 2}}', "a.json, line 2: not valid JSON"),
        ("a.yaml", "text_decoder:\n\ttp: 2", "a.yaml, line 2: not valid YAML"),
        ("a.yaml", "", "must hold a mapping"),
        ("a.yaml", "a: 1\n---\nb: 2", "2 YAML documents"),
        ("a.yaml", "image_encoder: {tp:2, cp:2}", "has the text 'tp:2'"),
        ("a.yaml", "image_encoder: tp=2", "has the text 'tp=2'"),
        ("a.yaml", "image_encoder:\n  tp: 4\n  tp: 2", "gives tp twice, as 4 and as 2"),
        ("a.json", '{"image_encoder": {"tp": 4, "tp": 2}}', "gives tp twice"),
        ("a.yaml", "image_encoder: {tp: 4}\nimage_encoder: {cp: 2}", "gives image_encoder twice"),
        ("a.json", '{"model": {"vit_tower": [{"tp": 4}]}, "model": {"text_decoder": {}}}', "gives model twice"),
        ("a.yaml", "image_encoder_tp: 4\nimage_encoder_tp: 2", "gives image_encoder_tp twice"),
        (
            "a.yaml",
            "text_decoder: {tensor_paralel_size: 4}",
            "tensor_paralel_size is not a known size; did you mean tp",
        ),
        ("a.yaml", "image_encoder_contxet_parallel_size: 4", "did you mean cp"),
        ("a.yaml", "image_encoder: {}\ndecoder: {tp: 4}", "rename it text_decoder"),
        ("a.yaml", "text_decoder: 4", "text_decoder is 4, which names no dim"),
        ("a.yaml", "model: {text_decoder: [4, 1, 2]}", "names no dim"),
        ("a.yaml", "text_decoder: 4x2", "names no dim"),
        ("a.yaml", "text_decoder: tp4", "has the text 'tp4'"),
        ("a.json", '{"\\u001b[2J": {"image_encoder": {"tp": 0}}}', r"a.json: \\x1b\[2J.image_encoder.tp"),
        ("a\x1b\n.json", "{", r"a\\x1b\\n.json, line 1"),
        ("a.json", "[" * 2000, "recursion"),
        ("a.yaml", "lr: 1", "names no module"),
        ("a.json", '{"image_encoder": {"tp": NaN}}', "got nan"),
        ("a.yaml", "m: {image_encoder: {tp: two}}", "a.yaml: m.image_encoder.tp must be a positive whole number"),
        ("a.yaml", "image_encoder: {tp: yes}", "got True"),
        ("a.yaml", "image_encoder: {tp: 1, vit: {tp: 2}}", "tp 1 at image_encoder, but 2 at image_encoder.vit"),
    ],
)
def test_errors_name_the_place(tmp_path, name, content, pattern):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=pattern):
        read_layouts(tmp_path / name)


def test_json_with_hash_comments(tmp_path):
    text = '{# The "decoder\n"note": "#1", /* # */ "text_decoder": {"tp": 4}, // it\'s # 4\n} # end'
    (path := tmp_path / "model.json").write_text(text)
    assert read_layouts(path) == read_layouts({"text_decoder": {"tp": 4}})
