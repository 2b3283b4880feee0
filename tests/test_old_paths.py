"""Programs and pickles that name the modules of release 0.1.0."""

import pickle

import torch

import pymmperf
from pymmperf._utils.overrides import Override
from pymmperf.distributed.groups import SOLO
from tests.support.helpers import ROOT, run_python


def test_the_old_modules_can_be_a_programs_first_import():
    script = """
from pymmperf.sequence.sharding import SequenceSharding
from pymmperf.sequence.batch import shard_batch
from pymmperf.sequence import ulysses
from pymmperf.comm.ragged import Joined, ragged_all_gather, ragged_split
from pymmperf.integrations.transformers import ModelFamily, PatchHandle
import pymmperf._peak_memory, pymmperf.comm.groups
found = SequenceSharding, shard_batch, ulysses.ulysses_attention, Joined, ragged_all_gather, ragged_split
found += ModelFamily, PatchHandle
assert all(each is getattr(pymmperf, each.__name__) for each in found)
assert pymmperf.comm.groups.SOLO is SequenceSharding(1, None).group
"""
    run_python("-c", script)


def test_what_the_release_pickled_still_works():
    """The file has a used `SequenceSharding(5, None, cu_seqlens=[0, 2, 5], pad_multiple=4)`, and two results."""
    stored = (ROOT / "tests/support/released_objects.pickle").read_bytes()
    assert b"pymmperf.sequence.sharding" in stored and b"pymmperf.comm.groups" in stored
    sharding, denominator, joined = pickle.loads(stored)
    ids = torch.arange(1, 6)[None]
    own = pymmperf.shard_batch({"input_ids": ids}, sharding)
    assert own["input_ids"].tolist() == [[1, 2, 0, 0, 3, 4, 5, 0]] and own["position_ids"][0, 4:7].tolist() == [0, 1, 2]
    assert torch.equal(sharding.gather(own["input_ids"]), ids) and sharding.group is SOLO
    sharding.check()
    assert (denominator, denominator.mode, joined.lengths) == (2, "token_mean", [1])
    assert pickle.loads(b"cpymmperf._overrides\nOverride\n.") is Override
