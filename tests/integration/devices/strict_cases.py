"""What the strict device must allow, refuse and count. Each case runs in a worker that has it."""

import copy
import ctypes
import io
import mmap
import os
import signal
import threading

import torch
from pytest import raises
from torch import nn

from tests.support import strict_device

DEVICE = "strict"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def exit_code_of(function):
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@case
def it_is_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    with torch.accelerator.device_index(3):
        assert ones(1).device == torch.device("strict:3")
    layer = nn.Linear(1, 1)
    weight = layer.weight
    assert layer.to(DEVICE).weight is weight
    file = io.BytesIO()
    torch.save(ones(2), file)
    file.seek(0)
    assert torch.equal(torch.load(file), ones(2))


@case
def training_gives_the_values_of_the_cpu():
    for options in ({}, {"fused": True}):
        layers = [nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.LayerNorm(4)]
        on_host = nn.Sequential(*layers, nn.Linear(4, 2))
        on_device = copy.deepcopy(on_host).to(DEVICE)
        inputs = torch.randn(6, 2, 5)
        for model, device in ((on_host, "cpu"), (on_device, DEVICE)):
            optimizer = torch.optim.AdamW(model.parameters(), **options)
            scaler = torch.amp.GradScaler(device)
            for _ in range(3):
                scaler.scale(model(inputs.to(device)).square().mean()).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
        for name, wanted in on_host.state_dict().items():
            assert torch.equal(on_device.state_dict()[name].cpu(), wanted), name


@case
def autocast_has_the_policies_of_cuda():
    with torch.autocast(DEVICE, torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        assert product.dtype == torch.bfloat16
        assert product.softmax(0).dtype == product.exp().dtype == torch.float32


@case
def it_draws_from_its_own_generator():
    torch.manual_seed(1)
    on_host = torch.get_rng_state()
    before = torch.strict.get_rng_state()
    first = nn.functional.dropout(torch.rand(99, device=DEVICE))
    assert not torch.equal(nn.functional.dropout(torch.rand(99, device=DEVICE)), first)
    torch.strict.set_rng_state(before)
    assert torch.equal(nn.functional.dropout(torch.rand(99, device=DEVICE)), first)
    assert torch.equal(torch.get_rng_state(), on_host)
    with raises(RuntimeError, match="device type for generator"):
        ones(2).normal_(generator=torch.Generator())


@case
def its_memory_is_not_the_hosts():
    tensor = ones(2)
    with raises(TypeError, match="numpy"):
        tensor.numpy()
    assert exit_code_of(lambda: ctypes.string_at(tensor.data_ptr(), 8)) == -signal.SIGSEGV
    assert exit_code_of(lambda: ones(2)) == 1


@case
def devices_do_not_mix():
    for other in (torch.ones(2), torch.ones(2, device="strict:1")):
        with raises(RuntimeError, match="on the same device"):
            ones(2) + other
    with raises(RuntimeError, match="on the same device"):
        torch.stack([ones(), torch.tensor(1.0)])
    assert (ones(2) * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]


@case
def a_storage_can_be_freed_and_allocated_again():
    tensor = ones(4)
    tensor.untyped_storage().resize_(0)
    with raises(RuntimeError, match="has been freed"):
        tensor + 1
    tensor.untyped_storage().resize_(16)
    assert tensor.isnan().all()
    assert torch.add(ones(9), 1, out=ones(0)).tolist() == [2] * 9


@case
def a_copy_to_the_host_arrives_when_it_is_waited_for():
    for wait in (torch.Event.synchronize, lambda event: [event.query() for _ in range(3)]):
        source = ones(2)
        target = source.to("cpu", non_blocking=True)
        event = torch.accelerator.current_stream().record_event()
        source.zero_()
        torch.Stream().synchronize()
        assert target.is_pinned() and target.isnan().all()
        thread = threading.Thread(target=wait, args=(event,))
        thread.start()
        thread.join()
        assert target.tolist() == [1, 1]


@case
def the_source_of_a_copy_must_not_change_early():
    source = torch.ones(2).pin_memory()
    target = source.to(DEVICE, non_blocking=True)
    source.zero_()
    with raises(RuntimeError, match="pinned memory was changed"):
        target.tolist()
    assert torch.ones(2).pin_memory().to(DEVICE, non_blocking=True).tolist() == [1, 1]


@case
def streams_must_wait_for_each_other():
    main = torch.accelerator.current_stream()
    side = torch.Stream()
    tensor = ones(4)
    with side, raises(RuntimeError, match=r"aten::neg reads .* what aten::fill_ writes"):
        tensor.neg()
    side.wait_stream(main)
    with side:
        tensor[:2].to("cpu", non_blocking=True)
    tensor[2:].zero_()
    with raises(RuntimeError, match=r"aten::zero_ writes .* what aten::copy_ reads"):
        tensor.zero_()
    main.wait_stream(side)
    tensor.zero_()


@case
def freed_memory_needs_record_stream():
    def use_and_free(records):
        side = torch.Stream()
        tensor = ones(4)
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            tensor.neg()
        if records:
            tensor.record_stream(side)
        del tensor
        ones(4)

    use_and_free(records=True)
    with raises(RuntimeError, match="freed memory that aten::neg still uses"):
        use_and_free(records=False)


@case
def existing_memory_can_be_pinned():
    whole = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.float32)
    runtime = torch.strict.cudart()
    assert runtime.cudaHostRegister(whole.data_ptr(), 4096, 0) == 0
    assert runtime.cudaHostRegister(whole.data_ptr(), 4096, 0) != 0
    assert whole[8:].is_pinned()
    assert whole[8:10].copy_(ones(2), non_blocking=True).isnan().all()
    assert runtime.cudaHostUnregister(whole.data_ptr()) == 0
    assert not whole.is_pinned()


@case
def a_loader_pins_its_batches():
    ones(1)
    loader = torch.utils.data.DataLoader(torch.ones(4), pin_memory=True, num_workers=1)
    assert all(batch.is_pinned() for batch in loader)


@case
def waits_are_counted_where_they_are_made():
    tensor = ones(2)
    pinned = torch.ones(2).pin_memory()
    waiting = [
        *(tensor[0].item, tensor.tolist, tensor.cpu, tensor.nonzero, torch.accelerator.synchronize),
        lambda: bool(tensor[0]),
        lambda: tensor[tensor > 0],
        lambda: tensor[[0]],
        lambda: torch.tensor(1.0, device=DEVICE),
        lambda: torch.ones(2).to(DEVICE, non_blocking=True),
        lambda: pinned.to(DEVICE),
    ]
    for call in waiting:
        with strict_device.recording() as record:
            call()
        assert len(record.waits_from("tests")) == 1, (call, record)
        assert not record.waits_from("elastic")
    with strict_device.recording() as record:
        weight = nn.Parameter(pinned.to(DEVICE, non_blocking=True))
        (weight[tensor.long()] * 2).sum().backward()
        torch.optim.AdamW([weight]).step()
    assert not record.waits, record
    assert record.bytes("to_device", "pinned") == record.bytes("to_device") == 8


@case
def a_back_end_sees_the_same_memory():
    tensor = ones(2)
    strict_device.host_alias(tensor).mul_(3)
    assert tensor.tolist() == [3, 3]
    strict_device.note_access(tensor, True, "all_reduce")
    with torch.Stream(), raises(RuntimeError, match="all_reduce"):
        tensor.neg()


@case
def it_can_be_broken():
    try:
        os.environ["STRICT_DEVICE_FAULT"] = "missing"
        assert not torch.accelerator.is_available()
        os.environ["STRICT_DEVICE_FAULT"] = "allocation"
        assert torch.accelerator.is_available()
        with raises(RuntimeError, match="busy or unavailable"):
            ones(1)
    finally:
        os.environ["STRICT_DEVICE_FAULT"] = ""
