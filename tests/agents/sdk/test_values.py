"""Converting the metrics, parameters and images that a script logs."""

import argparse
import dataclasses
import enum
import io
import json
import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from pooldeck.errors import PooldeckError
from pooldeck.protocol.masking import Masker
from pooldeck.sdk import notices, secrets, values
from pooldeck.sdk.media import images


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())
    monkeypatch.setattr(secrets, "masker", Masker())


def test_scalars_of_any_library_and_nested_dicts_become_floats():
    given = {
        "python": {"int": 1, "bool": True, "decimal": Decimal("1.5"), "inf": -math.inf},
        "numpy": {"f32": np.float32(0.25), "i64": np.int64(2), "one": np.array([[3.0]])},
        "torch": {"grad": torch.ones((), requires_grad=True) * 4, "bf16": torch.tensor([5.0], dtype=torch.bfloat16)},
        7: 6.0,
    }
    assert list(values.metrics_of(given, {}).values()) == [1, 1, 1.5, -math.inf, 0.25, 2, 3, 4, 5, 6]
    assert list(values.metrics_of(given, {}))[::4] == ["python/int", "numpy/f32", "torch/bf16"]


@pytest.mark.parametrize("bad", [b"0.5", None, [1.0], np.ones(3), torch.ones(2), 1j, 10**400, object()], ids=type)
def test_what_is_no_number_gets_one_warning_and_the_rest_is_kept(bad, capsys):
    assert [values.metrics_of({"bad": bad, "good": 1.0}, {}) for _ in range(3)] == [{"good": 1.0}] * 3
    assert capsys.readouterr().err.count("'bad' is not a single number") == 1


def test_names_and_nesting_past_their_limits_are_left_out(capsys):
    loop = {"kept": 1.0}
    loop["again"] = loop
    assert len(values.metrics_of(loop, {})) == 20
    assert values.metrics_of({"x" * 251: 1.0, "": 1.0, "nul\0": 1.0}, {}) == {"nul\ufffd": 1.0}
    assert capsys.readouterr().err.count("\n") == 3


@pytest.mark.parametrize(
    ("given", "step"),
    [(3.0, 3), (np.int32(4), 4), (torch.tensor(5), 5), (0.5, None), ("7", None), (2**60, None), (math.nan, None)],
)
def test_a_step_is_a_whole_number(given, step):
    assert values.step_of(given) == step


def test_parameters_come_from_dataclasses_and_namespaces_as_json():
    @dataclasses.dataclass
    class Config:
        optimizer: argparse.Namespace
        kind: enum.Enum
        extras: dict

    extras = {"path": Path("data"), "sizes": (1, np.int8(2)), "clip": math.inf, "act": torch.nn.ReLU, "seed": 2**64}
    config = Config(
        argparse.Namespace(lr=np.float64(0.1), to=torch.device("cpu")), enum.Enum("K", {"A": "a"}).A, extras
    )
    assert json.loads(json.dumps(values.params_of(config), allow_nan=False)) == {
        "optimizer": {"lr": 0.1, "to": "cpu"},
        "kind": "a",
        "extras": {
            "path": "data",
            "sizes": [1, 2],
            "clip": "Infinity",
            "act": "torch.nn.modules.activation.ReLU",
            "seed": 2**64,
        },
    }


def test_one_oversized_or_endless_parameter_costs_no_other(capsys):
    endless = []
    endless += [endless] * 50
    assert values.params_of({"text": "x" * 2_000_000, "lr": 1, "endless": endless, "after": 2}) == {"lr": 1, "after": 2}
    assert "'text' is left out" in capsys.readouterr().err
    with pytest.raises(PooldeckError, match="not list"):
        values.params_of([1])


def test_secret_parameters_are_masked_and_a_models_tokens_are_not():
    plain = {"max_tokens": 5, "eos_token": "</s>", "tokenizer": "bert-base", "sort_key": "length", "use_token": True}
    hidden = {"hub_token": "abcdefgh1", "apiKey": "k", "db": {"password": "hunter22"}}
    masked = {"hub_token": "[secret]", "apiKey": "[secret]", "db": {"password": "[secret]"}}
    assert values.params_of(plain | hidden) == plain | masked
    assert secrets.masked("connecting with hunter22") == "connecting with [secret]"


def test_ordinary_parameters_that_look_like_secrets_are_kept():
    plain = {
        "model": "sk-learn-random-forest-baseline",
        "special_token": "<extra_id_0>",
        "think_token": "<|think|>",
        "token": "[MASK]",
        "target_token": " London",
        "rare_token": "sks",
        "hub_token": "<HUB_TOKEN>",
        "password": "",
    }
    assert values.params_of(plain) == plain


def test_a_secret_is_masked_in_an_earlier_parameter_a_key_and_a_number(monkeypatch):
    for name, value in {"POOLDECK_SECRETS": "PIN SHORT", "PIN": "804213", "SHORT": "abcdef"}.items():
        monkeypatch.setenv(name, value)
    secrets.learn_environment()
    given = {"dsn": "db?p=hunter22", "password": "hunter22", "pin": 804213, "by": {"abcdef": "x abcdef"}}
    hidden = {"dsn": "db?p=[secret]", "password": "[secret]", "pin": "[secret]", "by": {"[secret]": "x [secret]"}}
    assert values.params_of(given) == hidden


def test_omegaconf_values_that_do_not_resolve_are_kept_as_written(monkeypatch):
    monkeypatch.setenv("THE_LOGIN", "s3cr3t-value")
    unset = "${oc.env:NO_SUCH_VARIABLE}"
    written = {
        "lr": 0.1,
        "resume": "???",
        "data": {"root": unset, "sizes": [1, "???", "${nowhere}", 4]},
        "token": unset,
    }
    resolving = {"twice": "${lr}", "url": "db/${password}", "password": "${oc.env:THE_LOGIN}"}
    resolved = {"twice": 0.1, "url": "db/[secret]", "password": "[secret]"}
    assert values.params_of(OmegaConf.create(written | resolving)) == written | resolved


def test_a_value_whose_own_code_raises_costs_no_other(capsys):
    def fail(*_):
        raise KeyError("broken")

    @dataclasses.dataclass
    class Lazy:
        size: int = 3
        device: str = dataclasses.field(init=False, default=property(fail, lambda *_: None))

    class Config:
        to_dict = fail

        def __init__(self):
            self.layers = 2

    mute = type("Mute", (), {"__str__": fail})()
    given = {
        "lazy": Lazy(),
        "config": Config(),
        "list": [1, mute, {"deep": type("Empty", (), {"to_dict": fail})(), "fine": 2}],
        "dotted": type("Dotted", (), {"__getattr__": fail, "__str__": lambda _: "dotted"})(),
        mute: 1,
        "lr": 0.1,
    }
    assert values.params_of(given) == {
        "lazy": {"size": 3, "device": "[unreadable]"},
        "config": {"layers": 2},
        "list": [1, "[unreadable]", {"deep": "[unreadable]", "fine": 2}],
        "dotted": "dotted",
        "<Mute>": 1,
        "lr": 0.1,
    }
    assert values.params_of(Config()) == {"layers": 2}
    assert "'device' raised KeyError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"using hf_{'a' * 34}.", "using [secret]."),
        (f"OPENAI=sk-proj-{'b' * 40}", "OPENAI=[secret]"),
        ("postgres://ada:pa55@db/x", "postgres://[secret]@db/x"),
        ('+API_KEY = "abcd1234"', '+API_KEY = "[secret]"'),
        ("Namespace(lr=1, auth_token='abcdef')", "Namespace(lr=1, auth_token='[secret]')"),
        ("db_password: s3cr3tvalue", "db_password: [secret]"),
        ("password = args.password", None),
        ('pad_token = "<pad>"; sort_key = "length"', None),
        ("task-specific-fine-tuning-of-large-models at http://host:8600/a@b", None),
    ],
)
def test_secrets_in_text(text, expected):
    assert secrets.masked(text) == (expected or text)


def test_secrets_in_a_command():
    words = ["train.py", "--api-key", "abc", "--lr", "0.1", "--hf_token=xyz", "db.password=pw", "--max-tokens", "9"]
    assert " ".join(secrets.masker.command(words)) == (
        "train.py --api-key [secret] --lr 0.1 --hf_token=[secret] db.password=[secret] --max-tokens 9"
    )


PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


@pytest.mark.parametrize(
    "image",
    [PIXELS, PIXELS / 255, PIXELS.astype(int), torch.tensor(PIXELS).permute(2, 0, 1) / 255, Image.fromarray(PIXELS)],
    ids=["bytes", "floats", "integers", "channels first", "PIL"],
)
def test_images_become_pngs_with_the_same_pixels(image):
    assert (np.asarray(Image.open(io.BytesIO(images.content_of(image)))) == PIXELS).all()


def test_an_image_of_another_range_is_stretched_and_a_batch_is_refused():
    assert np.asarray(Image.open(io.BytesIO(images.content_of(np.array([[-1.0, 1.0]]))))).tolist() == [[0, 255]]
    with pytest.raises(PooldeckError, match=r"\(2, 3, 8, 8\)"):
        images.content_of(torch.zeros(2, 3, 8, 8))
