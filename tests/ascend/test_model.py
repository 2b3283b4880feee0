"""The shipped kernel source on the checking model, under the address and undefined-behaviour sanitizers."""

import re
import shutil

import pytest

from tests.ascend.programs import CHIPS, CSRC, SANITIZED, Program, run


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Program("cases", tmp_path_factory.mktemp("model"), SANITIZED)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kernels", ["copy", "softmax"])
def test_the_kernels_equal_plain_loops_and_break_no_rule(cases, kernels, chip):
    result = run(cases.path, kernels, *CHIPS[chip])
    assert result.returncode == 0 and re.fullmatch(r"passed \d\d+\n", result.stdout), result.stdout + result.stderr


COPY, SOFTMAX, TILING = "segments.asc", "cross_entropy.asc", "ascend_tiling.cpp"
# What is compiled anew, the file that changes, a pattern in it, its replacement, and how the fault starts.
BUGS = {
    "a plain queue for a pure copy": (COPY, COPY, r"TQueBind<.*?1>", "TQue<TPosition::VECIN, 1>", "ordering: MTE3"),
    "no EnQue and DeQue": (COPY, COPY, r"queue_.EnQue.*?>\(\);", "auto leaving = arriving;", "ordering: MTE3"),
    "no FreeTensor": (COPY, COPY, r"queue_.FreeTensor\(leaving\);", "", "queue"),
    "no event after the fill": (COPY, COPY, r"order<HardEvent::V_MTE3>\(\);", "", "ordering: MTE3"),
    "a store from VECCALC": (COPY, COPY, "TBuf<TPosition::VECOUT>", "TBuf<TPosition::VECCALC>", "operand"),
    "a fill buffer half written": (COPY, COPY, "lanes, kRepeats,", "lanes, kRepeats / 2,", "poison"),
    "more lines than a buffer holds": (COPY, COPY, r"/ padded\(bytes\)", "/ bytes", "capacity"),
    "a write beyond the target": (COPY, COPY, r"return tiling_.target_bytes;", "return 1LL << 40;", "bounds"),
    "shares that overlap": (COPY, COPY, r"start_of_part\(part\);", "start_of_part(part / 2);", "sharing"),
    "bf16 cut off, not rounded": (
        *(COPY, "floats.h", "AscendC::RoundMode::CAST_RINT"),
        *("AscendC::RoundMode(__is_same(T, half) ? 1 : 5)", "result"),
    ),
    "bf16 with no rounding mode": (COPY, "floats.h", "CAST_RINT", "CAST_NONE", "operand"),
    "no vector barrier": (SOFTMAX, "floats.h", r"(Exp\(data, data, count\);)\s+\S+", r"\1", "ordering: V"),
    "no event before a scalar read": (SOFTMAX, "floats.h", r"order<HardEvent::V_S>\(\);", "", "ordering: S"),
    "no event before the statistics leave": (SOFTMAX, SOFTMAX, r"order<HardEvent::S_MTE3>\(\);", "", "ordering: MTE3"),
    "no event after they have left": (SOFTMAX, SOFTMAX, r"order<HardEvent::MTE3_S>\(\);", "", "ordering: S"),
    "a flag that is never waited for": (
        SOFTMAX,
        "device.h",
        r"AscendC::WaitFlag<kEvent>\(id\);",
        "",
        "ordering|events",
    ),
    "a misaligned fold": (SOFTMAX, "softmax.h", "count % kAlignedHalves", "count % 2", "alignment"),
    "a short work buffer": (SOFTMAX, "softmax.h", r"2 \* \(count / kLanes \+ 1\)", "8", "capacity"),
    "a sum over padding": (SOFTMAX, "softmax.h", r"count = x.count;", "count = (x.count + 7) / 8 * 8;", "poison"),
    "scalar stores of the statistics": (
        *(SOFTMAX, SOFTMAX, r"writer.add\(.*?\)\);"),
        *("global<float>(statistics, tiling.rows * 4).SetValue(tile.row * 4, row.row_max);", "sharing"),
    ),
    "a label cut to 32 bits": (SOFTMAX, SOFTMAX, "const int64_t label =", "const int32_t label =", "result"),
    "no rescaling when the largest rises": (SOFTMAX, SOFTMAX, r"if \(tile.column > 0\)", "if (false)", "result"),
    "a moment that forgets the old largest": (SOFTMAX, SOFTMAX, r" \+ row.sum_exp \* drop", "", "result"),
    "tiles beyond the on-chip buffer": (TILING, TILING, r"queues \* kBuffers", "queues", "capacity"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_seeded_bug_is_caught(cases, bug, tmp_path):
    compiled, changed, pattern, replacement, fault = BUGS[bug]
    sources = shutil.copytree(CSRC, tmp_path / "csrc")
    (path,) = sources.rglob(changed)
    text, replacements = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    assert replacements
    path.write_text(text)
    program = cases.with_other(*sources.rglob(compiled), tmp_path)
    result = run(program, "copy" if compiled == COPY else "softmax", *CHIPS["A2 and A3, 48 cores"])
    assert result.returncode == 1 and re.match(fault, result.stdout), result.stdout + result.stderr
