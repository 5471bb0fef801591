import pytest

from pooldeck.cli import flow_triggers, sweep_file
from pooldeck.errors import PooldeckError

FILE = """\
program: train.py
method: random
metric: {name: loss}
parameters:
  lr: {min: 1e-5, max: "0.1", distribution: Log_Uniform_Values}
  decay: {values: [1e-4, "1e-4"]}
  net:
    parameters:
      depth: {min: 1, max: 3}
"""


def read(tmp_path, text, notices=None, encoding="utf-8"):
    (path := tmp_path / "sweep.yaml").write_bytes(text.encode(encoding))
    return sweep_file.read(path, [].append if notices is None else notices.append)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_it_was_saved(tmp_path, encoding):
    lr, decay, depth = read(tmp_path, FILE.replace("\n", "\r\n").replace("method", "Method"), None, encoding).parameters
    assert (lr.numbers, decay.values) == ({"min": 1e-5, "max": 0.1}, [1e-4, "1e-4"])
    assert (depth.name, depth.distribution) == ("net.depth", "int_uniform")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("random", "annealing"), "line 2: method: use one of"),
        (("min: 1,", "min: 9,"), "line 9: parameters.net.parameters.depth.min: it is above"),
        (("1e-5", "0"), "line 5: .*above 0"),
        (("random", "grid"), "line 5: .*grid cannot list"),
        (("metric: {name: loss}", "run_caps: 3"), "line 3: .*Did you mean `run_cap`"),
        (("metric: {name: loss}", "early_terminate: {type: hyperband, min_iter: 1}"), "need a metric"),
        (("metric: {name: loss}", "command: [python, '${arguments}']"), "line 3: .*no macro"),
        (("  decay", "  lr"), "line 6: `lr` is given twice"),
        (("  decay", "\tdecay"), "line 6"),
        (("program: train.py\n", ""), "name the script"),
        (("{name: loss}", "&a [*a]"), "no sweep file"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, change, message):
    with pytest.raises(PooldeckError, match=message):
        read(tmp_path, FILE.replace(*change))


def test_a_key_without_effect_is_named(tmp_path):
    read(tmp_path, f"{FILE}entity: lab\n", notices := [])
    assert "line 10: `entity` is not supported" in notices[0]


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--a=1", "--on=True", "--off=False"]),
        ("args_no_hyphens", ["a=1", "on=True", "off=False"]),
        ("args_no_boolean_flags", ["--a=1", "--on"]),
        ("args_json", ['{"a": 1, "on": true, "off": false}']),
        ("envvar:DATA", ["/data"]),
    ],
)
def test_macros_expand_as_they_do_in_wandb(tmp_path, macro, words):
    config = read(tmp_path, FILE + f"command: ['${{env}}', '${{interpreter}}', '${{program}}', '${{{macro}}}']")
    assert config.command_for({"a": 1, "on": True, "off": False}, {"DATA": "/data"}) == ["python", "train.py", *words]


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        ("schedule", {"cron": "@daily"}),
        ("schedule(cron='0 10 ? * 2-6 *', timezone='Asia/Tokyo')", {"cron": "0 10 * * 1-5", "timezone": "Asia/Tokyo"}),
        ("trigger_on_finish(flows=['p.prod.A', {'name': 'B'}])", {"after_flows": ["A", "B"]}),
    ],
)
def test_a_flows_own_triggers_are_read(tmp_path, decorator, expected):
    (path := tmp_path / "flow.py").write_text(f"@{decorator}\nclass Nightly(FlowSpec): pass")
    assert flow_triggers.read(path).items() >= {"name": "Nightly", **expected}.items()
