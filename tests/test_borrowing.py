"""The API leaves its caller as it found it, also when two calls overlap."""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Wrapped, batch, greys, linear, rough, tiny
from torch import nn
from torch.utils.data import DataLoader

import deepfool_cli
from deepfool_cli import attack, evaluate
from deepfool_cli.engine import loop

pytestmark = [pytest.mark.quick, pytest.mark.threads]


class Merging(nn.Linear):
    """As LoRA's layers do, it adds its update to its weights in eval mode."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.merged = not mode
            self.bias.data += -1 if mode else 1
        return super().train(mode)


def test_a_layer_whose_train_does_work_gets_it_undone():
    model = nn.Sequential(tiny(), Merging(5, 5), Merging(5, 5).eval())
    model[1].bias.data.zero_()
    before = [layer.training for layer in model.modules()]
    assert attack(model, batch(2)).success.all()
    assert [layer.training for layer in model.modules()] == before
    assert (model[1].merged, model[2].merged) == (False, True) and not model[1].bias.any()


def test_two_calls_at_once_are_as_if_made_in_turn():
    """Left to themselves, the first would end, and restore train mode, while the second is at work."""
    first_is_in, second_is_in, caller = threading.Event(), threading.Event(), threading.local()

    def meeting(x):
        if (role := vars(caller).pop("role", None)) == "first":
            first_is_in.set()
            second_is_in.wait(0.3)
        elif role == "second":
            second_is_in.set()
            first.result(60)
        return x

    def call(role):
        caller.role = role
        return attack(model, batch(2)).images

    model = Wrapped(rough(), meeting).train()
    state, expected = copy.deepcopy(model.state_dict()), call(None)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, "first")
        first_is_in.wait(60)
        found = [pool.submit(call, "second").result(), first.result()]
    assert all(torch.equal(images, expected) for images in found) and model.training
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("ahead", [False, True], ids=["as it is read", "ahead, in a thread"])
def test_the_data_of_one_call_may_make_another(ahead):
    model = linear().train()
    with ThreadPoolExecutor(1) as pool:
        batches = (pool.map if ahead else map)(
            lambda x: (attack(model, x).images, model(x).argmax(1)), greys(8).split(2)
        )
        assert evaluate(model, batches, norm="l2", radius=0.1).clean_accuracy == 0
    assert model.training


def test_two_evaluations_that_wait_for_their_data_end_in_turn():
    def slowly(pause):
        for x in greys(4).split(2):
            yield x, [0, 0]
            time.sleep(pause)
            modes.append(model.training)

    model, modes = linear().train(), []
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(evaluate, model, slowly(pause), norm="l2", radius=9) for pause in (0.05, 0.4)]
    assert [call.exception() for call in calls] == [None] * 2 and modes == [False] * 4 and model.training


def test_a_call_that_fails_gives_up_its_turn():
    def batches():
        yield greys(2), [0, 0]
        raise OSError

    with pytest.raises(OSError):
        evaluate(linear(), batches(), norm="l2", radius=0.1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(attack, tiny(), batch(1)).result(60).success


def test_a_thread_that_starts_during_a_call_gets_the_usual_thread_count(monkeypatch):
    advance, counts = loop.advance, set()

    def watched(*arguments):
        if arguments[0] and len(counts) < 2:
            (other := threading.Thread(target=lambda: counts.add(torch.get_num_threads()))).start()
            other.join()
        return advance(*arguments)

    monkeypatch.setattr(loop, "advance", watched)
    monkeypatch.setattr("deepfool_cli.api.preparation.UNTUNED_VALUES", 0)  # so that there are several workers
    attack(tiny(), batch(40))
    assert counts == {torch.get_num_threads()}


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("kind", [nn.DataParallel, nn.parallel.DistributedDataParallel])
def test_a_parallel_wrapper_is_never_run(kind, is_inside, process_group, monkeypatch):
    wrapper = kind(tiny())
    model = Wrapped(wrapper) if is_inside else wrapper
    monkeypatch.setattr(kind, "forward", None)
    assert torch.equal(attack(model, batch(3)).images, attack(tiny(), batch(3)).images)
    assert wrapper in list(model.modules())


def test_a_parallel_wrapper_with_a_forward_of_its_own_keeps_it():
    class Negated(nn.DataParallel):
        def forward(self, x):
            return -super().forward(x)

    assert attack(Negated(tiny()), batch(3)).clean_class.equal(tiny()(batch(3) / 255).argmin(1))


def attacked(images):
    threads = set()
    model = Wrapped(tiny(), lambda x: threads.add((threading.get_ident(), torch.get_num_threads())) or x)
    return attack(model, torch.stack(images)).success, len(threads), max(count for _, count in threads)


def test_it_keeps_to_one_thread_in_a_loaders_worker():
    loader = DataLoader(batch(40), 40, num_workers=1, collate_fn=attacked, timeout=60, multiprocessing_context="fork")
    ((success, *threads),) = loader
    assert success.all() and threads == [1, 1]


def test_no_tensor_of_a_call_waits_for_the_garbage_collector(monkeypatch):
    """On a GPU, it would hold memory that the caller's training needs."""
    made, advance = [], loop.advance

    def watched(groups, newcomers, stages, judge):
        made.extend(weakref.ref(each) for each in (judge.network, *(g.batch.point.r for g in groups.values())))
        return advance(groups, newcomers, stages, judge)

    monkeypatch.setattr(loop, "advance", watched)
    gc.disable()
    try:
        attack(tiny(), batch(3))
        assert len(made) > 3 and not [ref for ref in made if ref() is not None]
    finally:
        gc.enable()


def test_a_notebook_can_list_the_names_and_show_a_result(card):
    assert {"attack", "evaluate", "load_model"} <= set(dir(deepfool_cli))
    classifier = deepfool_cli.load_model(card)
    shown = repr(attack(classifier, batch(3)))
    assert "3 fooled" in shown and len(shown) < 100 and len(repr(classifier)) < 100
