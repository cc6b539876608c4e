"""The launches of an optimizer step, against the mock driver. Nothing is computed, so the tensors are on the CPU."""

from array import array

import pytest
import torch

from bnb_core.backends import using
from bnb_core.backends.cuda.optim import launch
from bnb_core.backends.cuda.runtime import launcher, paging
from bnb_core.formats.optimizer_step import COUNTER_KEY, STATE_BLOCKSIZE
from bnb_core.plugins.cuda.table.optim import BLOCK_SIZE, ROW, TYPE_CODES
from optim.runs import make, members, offload, parameters, set_gradients, train


class Recorder:
    """Steps an optimizer and reads back what it launched. `stream` and `capturing` stand in for torch's."""

    def __init__(self, mock):
        self.mock, self.stream, self.capturing, self.tables = mock, 0, False, {}

    def step(self, optimizer):
        """The kernels' names, with a run of table writes as one."""
        self.mock.launches.clear()
        optimizer.step()
        self.updates, names, end = [], [], None
        for each in self.mock.launches:
            given = each.arguments
            if each.kernel == "optim_write":
                if given["to"] != end:
                    names.append("write")
                    self.tables[given["to"]] = table = bytearray()
                table += given["words"][: 8 * given["count"]]
                end = given["to"] + 8 * given["count"] if given["count"] == len(given["words"]) // 8 else None
                continue
            names.append(each.kernel.removeprefix("optim_"))
            if "grads" in given:
                table = bytes(self.tables[given["table"]])
                rows = [ROW.unpack(table[i * ROW.size :][: ROW.size]) for i in range(given["count"])]
                self.updates.append({**given, "rows": rows, "grid": each.geometry[0], "words": array("q", table)})
        return names

    def capture(self, optimizer):
        self.capturing = True
        try:
            return self.step(optimizer)
        finally:
            self.capturing = False


@pytest.fixture
def recorder(mocked, mock_driver, monkeypatch):
    backend, found = mocked(), Recorder(mock_driver)
    monkeypatch.setattr(launcher, "current_stream", lambda index: found.stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: found.capturing)
    monkeypatch.setattr(backend, "is_capturing", lambda device: found.capturing)
    with using(backend, "cpu"):
        yield found


def started(name="AdamW8bit", shapes=((4096,),) * 3, dtype=torch.float32, **options):
    set_gradients(params := parameters("cpu", dtype, shapes), 0)
    return make(name, params, **options)


def assert_rows_name_the_tensors(update, optimizer):
    params = members(optimizer)
    assert array("Q", update["grads"])[: len(params)].tolist() == [p.grad.data_ptr() for p in params]
    for row, p in zip(update["rows"], params, strict=True):
        tensors = {"param": p, **{key: value for key, value in optimizer.state[p].items() if key != "step"}}
        assert {key: row[key] for key in tensors} == {key: value.data_ptr() for key, value in tensors.items()}
        assert update["step"] + row["step_offset"] == optimizer.state[p]["step"]


def test_the_kernels_block_is_the_formats():
    assert BLOCK_SIZE == STATE_BLOCKSIZE


def test_a_step_is_one_launch(recorder):
    optimizer = started(shapes=[(4096,)] * 448)
    assert recorder.step(optimizer) == ["write", "Adam_8"]
    set_gradients(members(optimizer), 1)
    assert recorder.step(optimizer) == ["Adam_8"]
    assert_rows_name_the_tensors(*recorder.updates, optimizer)


def test_rows_give_sizes_types_and_strides(recorder):
    optimizer = started("Lion32bit", [(70_001,), (0,), (3, 5)], torch.bfloat16)
    last = members(optimizer)[2]
    last.grad = last.grad.t().contiguous().t()
    recorder.step(optimizer)
    (update,) = recorder.updates
    assert [(row["n"], row["end_chunk"]) for row in update["rows"]] == [(70_001, 2), (0, 2), (15, 3)]
    row = update["rows"][2]
    assert (update["grid"], row["type"], row["param_layout"]) == (3, TYPE_CODES["bf16"], 0)
    assert update["words"][row["grad_layout"] :].tolist() == [5, 3, 0, 1]


@pytest.mark.parametrize(
    "change",
    [
        offload,
        pytest.param(lambda o: setattr(members(o)[1], "data", members(o)[1].data.clone()), id="parameter"),
        pytest.param(lambda o: o.state[members(o)[1]].update(step=50), id="step"),
    ],
)
def test_a_change_writes_the_table_once(change, recorder):
    recorder.step(optimizer := started())
    for _ in range(2):
        change(optimizer)
        assert recorder.step(optimizer) == ["write", "Adam_8"]
        assert_rows_name_the_tensors(*recorder.updates, optimizer)
        assert recorder.step(optimizer) == ["Adam_8"]
        optimizer.state[members(optimizer)[0]]["step"] += 1


def test_another_stream_gets_its_own_table(recorder):
    recorder.step(optimizer := started())
    recorder.stream = 7
    assert recorder.step(optimizer) == ["write", "Adam_8"]


def test_a_launch_takes_480_tensors_and_clipping_two_more_launches(recorder):
    names = recorder.step(started("LARS32bit", [(2,)] * 481))
    assert names == ["write", "write", *["Momentum_32", "clip", "Momentum_32"] * 2]
    assert [len(update["rows"]) for update in recorder.updates] == [480, 480, 1, 1]
    assert [(bool(update["partials"]), bool(update["clips"])) for update in recorder.updates[:2]] == [(1, 0), (0, 1)]


def test_paged_state_is_fetched_a_launch_at_a_time(recorder, monkeypatch):
    optimizer, fetched = started("PagedAdamW8bit"), []
    monkeypatch.setattr(launch, "_PAGED_BYTES_PER_LAUNCH", 4 * 4096)
    monkeypatch.setattr(paging, "is_paged", lambda tensor: True)
    monkeypatch.setattr(paging, "prefetch", lambda tensors, index: fetched.append(len(tensors)))
    assert recorder.step(optimizer) == ["write", "write", "Adam_8", "Adam_8"]
    assert fetched == [4, 2]


def test_a_graph_writes_its_own_table_and_counts_on_the_device(recorder):
    recorder.step(optimizer := started())
    counted = ["write", "count_step", "Adam_8"]
    assert [recorder.capture(optimizer), recorder.step(optimizer)] == [counted, counted]
    assert [recorder.capture(optimizer), recorder.step(optimizer)] == [counted, counted[1:]]
    assert_rows_name_the_tensors(*recorder.updates, optimizer)
    optimizer.state[members(optimizer)[0]][COUNTER_KEY].fill_(4)
    saved = optimizer.state_dict()["state"]
    assert [state["step"] for state in saved.values()] == [5, 1, 1]
    assert COUNTER_KEY not in saved[0]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda o: o.add_param_group({"params": parameters("cpu", shapes=[(4096,)])}), id="group"),
        pytest.param(lambda o: o.state.pop(members(o)[2]), id="state"),
    ],
)
def test_new_state_after_a_capture_counts_from_one(change, recorder):
    recorder.step(optimizer := started())
    recorder.capture(optimizer)
    change(optimizer)
    train(optimizer, [1])
    assert (state := optimizer.state[members(optimizer)[-1]])["step"] == 1
    assert COUNTER_KEY not in state
    recorder.capture(optimizer)
    assert len({state[COUNTER_KEY].data_ptr() for state in optimizer.state.values()}) == len(members(optimizer))


def test_a_graph_cannot_create_state_but_may_follow_a_load(recorder):
    with pytest.raises(RuntimeError, match="call step"):
        recorder.capture(optimizer := started())
    recorder.step(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert recorder.capture(optimizer) == ["write", "count_step", "Adam_8"]
