"""Precision that suits the machine."""

import pytest
import torch

import milepost as mp
from milepost.runtime import precision

from support import Call, eval_data, results, train


@pytest.fixture(params=[False, True], ids=["without bf16", "with bf16"])
def native(request, monkeypatch):
    monkeypatch.setattr(precision, "is_native", lambda device, name: request.param)
    return request.param


def test_slow_bf16_is_said_before_the_first_step(run, native, caplog):
    said = []
    train(run, steps=1, precision="bf16", hooks=[Call(start=lambda _: said.append(caplog.text))])
    assert ("no bf16 instructions" in said[0]) is not native


def test_auto_trains_in_what_the_processor_has(run, other, native, caplog):
    train(run, steps=2, precision="auto")
    assert "instructions" not in caplog.text
    train(other, steps=2, precision="bf16" if native else "fp32")
    assert not mp.diff(run, other)


def test_an_evaluation_records_what_auto_came_to_and_says_what_is_slow(run, other, native, caplog):
    train(run, steps=1, evals=mp.EvalSpec(eval_data(), precision="auto"))
    assert results(run)[0]["settings"]["precision"] == ("bf16" if native else "fp32")
    assert "instructions" not in caplog.text
    train(other, steps=1, evals=mp.EvalSpec(eval_data(), precision="bf16"))
    assert ("no bf16 instructions" in caplog.text) is not native


@pytest.mark.parametrize(("capability", "chosen"), [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_a_card_that_only_emulates_bf16_is_refused_it(monkeypatch, capability, chosen):
    card = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    assert precision.resolved(card, "auto") == chosen
    precision.check(card, "fp16")
    if chosen == "fp32":
        with pytest.raises(mp.ConfigError, match="bf16 is not supported by a card"):
            precision.check(card, "bf16")


def test_a_processor_is_asked_for_its_instructions(monkeypatch):
    """oneDNN alone would also accept one that has only AVX-512."""
    monkeypatch.setattr(precision, "_in_onednn", lambda name: True)
    for flags, expected in (({"avx512_f": True}, False), ({"amx_bf16": True}, True), ({"bf16": True}, True)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda flags=flags: flags, raising=False)
        assert precision.is_native(torch.device("cpu"), "bf16") is expected
