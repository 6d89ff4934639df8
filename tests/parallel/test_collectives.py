"""What the ranks send each other in a training step."""

from unittest import mock

import torch
import torch.distributed as dist

from llm import cli
from llm.parallel import gradient_sum
from llm.parallel.process_group import join_process_group
from llm.parallel.ranks import Ranks
from llm.training.loop import TrainingLoop
from tests.parallel.test_layouts import PIPELINE, STAGE3, on, weights
from tests.support import tiny
from tests.support.processes import on_ranks
from tests.support.stock import with_lora


def counted_steps(commands):
    """For each command: what its steps pickle, and the buckets that start in and after backward."""
    join_process_group("cpu")
    gradient_sum._BUCKET_BYTES = 2**12
    step, start = TrainingLoop._step, gradient_sum._BucketSum.__init__
    overlap = gradient_sum.GradientSum.overlap_next_backward
    c10d, found = dist.distributed_c10d, []
    serialize = c10d._object_to_tensor

    def counted_step(self):
        c10d._object_to_tensor = lambda *given: found[-1].append("pickled") or serialize(*given)
        step(self)
        self.trainer.stop_signal()
        c10d._object_to_tensor = serialize

    def counted_start(*given):
        found[-1].append("during" if torch._C._current_graph_task_id() >= 0 else "after")
        start(*given)

    TrainingLoop._step, gradient_sum._BucketSum.__init__ = counted_step, counted_start
    for words, overlaps in commands:
        found.append([])
        gradient_sum.GradientSum.overlap_next_backward = overlap if overlaps else lambda _: None
        assert cli.main(words) == 0
    return found


def test_a_step_pickles_nothing_and_sums_during_the_backward_pass(job, tmp_path):
    system = {"role": "system", "content": "Answer in one word. " * 20}
    turns = ([{"role": r, "content": f"{r} {n}"} for r in ("user", "assistant")] for n in range(16))
    shared = tiny.write_rows(tmp_path / "a.json", ({"messages": [system, *t]} for t in turns))
    job.keys |= {"max_steps": 2, "save_strategy": "no"}
    cases = [({}, True), ({}, False), ({"dataset_name_or_path": shared}, True)]
    cases += [
        ({"dataset_name_or_path": shared}, False),
        (STAGE3 | {"lazy": True}, True),
        (PIPELINE, True),
    ]
    commands = [
        (job.words(**on(2, keys), output_dir=job.out / str(number)), overlaps)
        for number, (keys, overlaps) in enumerate(cases)
    ]
    for found in on_ranks(2, counted_steps, commands)[0]:
        assert not any("pickled" in events for events in found)
        for early, late in (found[0:2], found[2:4]):
            assert len(early) > 8 and (early, late) == (
                ["during"] * len(late),
                ["after"] * len(early),
            )
    for early, late in ("01", "23"):
        torch.testing.assert_close(
            weights(job.out / early), weights(job.out / late), atol=0, rtol=0
        )
    results = job.record(job.out / "2")["results"]
    assert results["train_computed_tokens"] < results["train_tokens"] * 0.7  # the prefix was shared


def test_most_of_an_adapter_is_sent_before_the_backward_pass_reaches_the_first_layer(monkeypatch):
    model, sent, early = with_lora(tiny.model(num_hidden_layers=8, layer_types=None)), [], []
    monkeypatch.setattr(dist, "all_reduce", lambda x, **_: sent.append(x.nbytes) or mock.Mock())

    def watch(layer, inputs, output):
        output.register_hook(lambda _: early.append(sum(sent)))

    model.get_decoder().layers[0].register_forward_hook(watch)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    total = gradient_sum.GradientSum(trained, Ranks(), torch.device("cpu"))
    total.overlap_next_backward()
    model(torch.arange(9)[None]).logits.sum().backward()
    total.finish()
    assert sum(sent) == sum(weight.nbytes for weight in trained)
    assert early == [sum(sent) * 7 / 8] and len(sent) == 8


def uneven_sums():
    join_process_group("cpu")
    gradient_sum._BUCKET_BYTES, ranks = 4, Ranks()
    early, late, one_rank, unused = all_weights = [
        torch.ones(1, requires_grad=True) for _ in "1234"
    ]
    total = gradient_sum.GradientSum(all_weights, ranks, torch.device("cpu"))
    if ranks.rank == 0:  # the other has no micro-batch
        total.overlap_next_backward()
        (early + late + one_rank).backward()
        (10 * late).backward()
    else:
        early.grad = torch.full([1], 2.0)
    total.finish()
    named = {"tokens": 2, "max_x": -1.5} if ranks.rank else {"tokens": 3, "loss": float("inf")}
    sums = [early.grad.item(), late.grad.item(), one_rank.grad.item(), unused.grad]
    return sums, repr(sorted(ranks.total_by_name(named).items())), ranks.total_by_name({})


def test_ranks_may_have_other_gradients_and_metrics():
    expected = [3, 11, 1, None], "[('loss', inf), ('max_x', -1.5), ('tokens', 5)]", {}
    assert on_ranks(2, uneven_sums)[0] == [expected] * 2
