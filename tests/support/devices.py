"""Accelerators on a machine that has none: `cpu:1` and `cpu:2` hold real values, and follow CUDA's rules on mixing.

It sees what Python does with tensors. It does not see backward passes, collectives or branches on `device.type`.
"""

import gc

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode

FIRST, SECOND = torch.device("cpu", 1), torch.device("cpu", 2)
_HOST = 0
_TAKES_ANY_DEVICE = ("copy_", "type_as", "backward", "_has_compatible_shallow_copy_type", "_foreach", "_fused")
_TAKES_ONLY_A_SHAPE = ("view_as", "expand_as", "reshape_as")


def place_of(tensor):
    return vars(tensor).get("place", _HOST)


def _place_named(target):
    return place_of(target) if isinstance(target, Tensor) else torch.device(target).index or _HOST


def _tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors_in(*value)
        elif isinstance(value, dict):
            found += _tensors_in(*value.values())
    return found


class FakeDevices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
        if attribute == "device" and place_of(args[0]):
            return torch.device("cpu", place_of(args[0]))
        if name == "__set__":
            if attribute == "data":
                args[0].place = place_of(args[1])
            return function(*args)
        if name in ("to", "cpu"):
            return self._moved(function, name, args, kwargs)
        given = _tensors_in(args, kwargs)
        self._check(name, args, given)
        place = max(map(place_of, given), default=_HOST)
        if name in ("__getitem__", "copy_", *_TAKES_ONLY_A_SHAPE) or name == "type_as":
            place = place_of(args[name == "type_as"])
        if kwargs.get("device") is not None:
            place = _place_named(kwargs["device"])
        result = function(*args, **kwargs)
        for tensor in _tensors_in(result):
            if all(tensor is not each for each in given):
                tensor.place = place
        return result

    @staticmethod
    def _moved(function, name, args, kwargs):
        targets = [each for each in (*args[1:], kwargs.get("device")) if isinstance(each, str | torch.device | Tensor)]
        place = _HOST if name == "cpu" else _place_named(targets[0] if targets else args[0])
        result = function(*args, **kwargs)
        if result is args[0] and place != place_of(result):
            result = result.clone()
        result.place = place
        return result

    @staticmethod
    def _check(name, args, given):
        if name in ("numpy", "__array__") and place_of(args[0]):
            raise TypeError("A tensor on a device cannot become a NumPy array.")
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors_in(args[1])
            places = {place_of(args[0]), *(place_of(index) for index in indices if place_of(index))}
            places |= {place_of(value) for value in _tensors_in(args[2:]) if indices and value.dim()}
        elif name.startswith(_TAKES_ANY_DEVICE + _TAKES_ONLY_A_SHAPE):
            return
        else:  # A scalar on the host goes with anything.
            places = {place_of(each) for each in given if place_of(each) or each.dim() or name in ("cat", "stack")}
        if len(places) > 1:
            raise RuntimeError(f"{name} got tensors on several devices.")


def put(module, device):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.place = device.index


def move_to_first(trainer, monkeypatch):
    for state in (PartialState, AcceleratorState):
        monkeypatch.setitem(state._shared_state, "device", FIRST)
    vars(trainer.args)["_setup_devices"] = FIRST
    for model in filter(None, (trainer.model, trainer.ref_model)):
        put(model, FIRST)


def spread_over_both(model):
    """As `device_map="auto"` does: each part takes its inputs to its device, and the outputs return to the first."""

    def sent_to(device):
        return lambda value: value.to(device) if isinstance(value, Tensor) else value

    def take_inputs(module, args, kwargs):
        return torch.utils._pytree.tree_map(sent_to(SECOND), (args, kwargs))

    def return_outputs(module, args, output):
        for name, value in list(output.items()):
            output[name] = sent_to(FIRST)(value)

    for part in (model.model.layers[-1], model.model.norm, model.lm_head):
        put(part, SECOND)
        part.register_forward_pre_hook(take_inputs, with_kwargs=True)
    model.register_forward_hook(return_outputs)


def bytes_on_devices():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is Tensor and place_of(each)]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())
