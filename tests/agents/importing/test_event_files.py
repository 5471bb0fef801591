import io
import json
import struct

import google_crc32c
import pytest

from pooldeck.tensorboard.event_files import EventReader, crc32c
from tests.support.event_files import scalars


def steps_in(data, reader=None):
    reader, steps = reader or EventReader(google_crc32c.value), []
    while (items := reader.read(io.BytesIO(data))) is not None:
        steps += [item.step for item in items]
    return steps, reader.damaged_count


def test_the_checksum_is_crc32c():
    assert crc32c(b"123456789") == 0xE3069283


def test_a_file_that_grows_by_bytes_gives_each_point_once():
    data, reader = scalars(range(-2, 3), "a" * 200) + scalars([300]), EventReader()
    assert [step for end in range(len(data) + 1) for step in steps_in(data[:end], reader)[0]] == [-2, -1, 0, 1, 2, 300]


@pytest.mark.parametrize("at", [0, 9, 14, 33])
def test_damage_costs_only_its_record(at):
    data = bytearray(scalars([1, 2, 3]))
    data[len(data) // 3 + at] ^= 0xFF
    assert steps_in(bytes(data)) == ([1, 3], 1)


def test_zeros_and_a_huge_length_are_skipped():
    assert steps_in(scalars([1]) + bytes(10**6) + struct.pack("<QI", 2**60, 0) + scalars([2])) == ([1, 2], 1)


def test_an_import_goes_on_where_it_stopped(site, tmp_path):
    (folder := tmp_path / "logs/a").mkdir(parents=True)
    for count, flags in ((5, ["--dry-run"]), (5, []), (9, []), (9, [])):
        (folder / "events.out.tfevents.1.host").write_bytes(scalars(range(count)) + b"cut")
        report = json.loads(site.cli("import", "logs", "--json", *flags).stdout)
        assert (report["imported"], report["left_out"]) == ({"points": count, "runs": 1}, {"damaged parts": 1})
        assert site.get("runs/")["count"] == (not flags)
    run = site.newest_run()
    assert (run["name"], run["started_at"][:4], site.values(run["id"], "loss")) == (
        "a",
        "2023",
        [(n, n) for n in range(9)],
    )
    assert "holds nothing to import" in site.cli("import", site.user_home).stderr
