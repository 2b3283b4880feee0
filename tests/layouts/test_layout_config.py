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
def test_whose_the_sizes_are(config, expected):
    assert read_layouts(config) == {"text_decoder": {}, **expected}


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
        ("a.yaml", "lr: 1", "names no module"),
        ("a.json", '{"image_encoder": {"tp": NaN}}', "got nan"),
        ("a.yaml", "m: {image_encoder: {tp: two}}", "a.yaml: m.image_encoder.tp must be a positive whole number"),
        ("a.yaml", "image_encoder: {tp: yes}", "got True"),
        ("a.yaml", "image_encoder: {tp: 1, vit: {tp: 2}}", "tp 1 at image_encoder, but 2 at image_encoder.vit"),
    ],
)
def test_faults_name_the_place(tmp_path, name, content, pattern):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=pattern):
        read_layouts(tmp_path / name)
