"""Raw SQL must read and write the same data as the ORM."""

import math
import re
from datetime import timedelta

import pytest

from benchmarks.raw_sql.cases import CASES
from pooldeck_server.core import raw_sql
from pooldeck_server.core.database import filter_in
from pooldeck_server.tracking.runs.models import Attempt, Param, Run
from pooldeck_server.tracking.series.models import JournalEntry, Series, Stream
from tests import ROOT


def fields_of(row):
    return {name: value for name, value in vars(row).items() if name != "_state"}


def test_loaded_rows_equal_the_orms(cluster):
    first, second = (cluster.finished({"lr": 0.1, "name": "α"}).row for _ in range(2))
    for defer, where, count in [
        ((), {"uuid": first.uuid}, 1),
        (("params",), {"uuid__in": [str(first.uuid), second.uuid], "project": first.project_id}, 2),
        ((), {"id": first.pk, "state": "queued"}, 0),
        ((), {"id__in": []}, 0),
    ]:
        loaded = sorted(raw_sql.load(Run, defer, **where), key=lambda run: run.pk)
        expected = Run.objects.filter(**where).defer(*defer).order_by("pk")
        assert list(map(fields_of, loaded)) == list(map(fields_of, expected)) and len(loaded) == count


def test_related_rows_are_loaded_in_the_same_query(cluster, django_assert_num_queries):
    run = cluster.finished({"lr": 0.1}).row
    Attempt.objects.create(run=run, task=run.tasks.get(), number=2)
    with django_assert_num_queries(1):
        first, second = raw_sql.load_with(Attempt, {"run": ("notes",), "task": ()}, run=run.pk)
        assert first.run is second.run and {first.number, second.number} == {1, 2}
        loaded = [fields_of(row) for row in (first, first.run, first.task)]
    expected = Attempt.objects.select_related("run", "task").defer("run__notes").get(pk=first.pk)
    assert loaded == [fields_of(row) for row in (expected, expected.run, expected.task)]


def test_each_saved_row_gets_its_own_values_of_only_the_named_fields(cluster):
    cluster.finished(), cluster.finished()
    attempts = list(Attempt.objects.order_by("pk"))
    for days, attempt in enumerate(attempts):
        attempt.last_seen_at, attempt.exit_code, attempt.host = cluster.now + timedelta(days), None, "not saved"
    raw_sql.save(attempts, "last_seen_at", "exit_code")
    assert list(Attempt.objects.order_by("pk").values_list("last_seen_at", "exit_code", "host")) == [
        (cluster.now, None, "laptop"),
        (cluster.now + timedelta(1), None, "laptop"),
    ]


def test_long_lists_are_inserted_updated_and_read_whole(cluster):
    stream, names = Stream.objects.create(), [f"m{number:04}" for number in range(1201)]
    raw_sql.insert(Series, ("stream_id", "kind", "name"), [(stream.pk, "metric", name) for name in names])
    ids = list(filter_in(stream.series.values_list("pk", flat=True), "name", names))
    assert len(ids) == len(names)
    for update, value in ((raw_sql.update, math.inf), (raw_sql.update_each, 5e-324), (raw_sql.update, None)):
        update(Series, ("shift", "last_value"), {pk: (-pk, value) for pk in ids})
        assert list(stream.series.values_list("shift", "last_value")) == [(-pk, value) for pk in ids]


@pytest.mark.parametrize("count", [1, 9, 600])
def test_awkward_values_are_written_as_they_are(cluster, count):
    texts = ["", "NULL", "None", 'a "b", {c}', "back\\slash\\", " %s\t\n\\N", "it's", "α😀", None]
    run, columns = cluster.finished().row, ("run_id", "name", "number", "text")
    given = [(run.pk, f"{n}{texts[n % 9]}", (1, 0.1, None, -1e308)[n % 4], texts[n % 9]) for n in range(count)]
    stored = Param.objects.order_by("pk").values_list(*columns)
    raw_sql.insert(Param, columns, given)
    assert list(stored.all()) == given

    query = "SELECT name, id FROM runs_param WHERE run_id = %s AND name IN ({})"
    ids = dict(raw_sql.rows_among(query, run.pk, among=[row[1] for row in given]))
    raw_sql.update(Param, columns[2:], {ids[row[1]]: new[2:] for row, new in zip(given, given[::-1], strict=True)})
    assert [row[2:] for row in stored.all()] == [row[2:] for row in given[::-1]]

    both = [*given, (run.pk, "new", 2, "")]
    ending = (
        "ON CONFLICT (run_id, name) DO UPDATE SET number = excluded.number, text = excluded.text RETURNING name, id"
    )
    assert ids.items() < dict(raw_sql.upsert(Param, columns, both, ending)).items()
    assert list(stored.all()) == both
    assert raw_sql.upsert(Param, columns, both, "ON CONFLICT DO NOTHING") == []


@pytest.mark.parametrize("bodies", [[bytes(range(256)), b""] * 150, [b"\\x00" * 50_000, b"'"]], ids=["many", "large"])
def test_bytes_and_json_are_saved_as_they_are(cluster, bodies):
    streams = [Stream.objects.create(card_metrics=[[f'"a\\{n}"', 1e22]]) for n in range(2)]
    raw_sql.insert(JournalEntry, ("stream_id", "body"), [(streams[0].pk, body) for body in bodies])
    entries = JournalEntry.objects.order_by("pk")
    assert raw_sql.byte_strings("SELECT body FROM telemetry_journalentry ORDER BY id") == bodies
    raw_sql.update_each(
        JournalEntry, ("body",), {one.pk: [body] for one, body in zip(entries, bodies[::-1], strict=True)}
    )
    assert [bytes(entry.body) for entry in entries.all()] == bodies[::-1]

    Stream.objects.update(card_metrics=[])
    raw_sql.save(streams, "card_metrics")
    assert [one.card_metrics for one in Stream.objects.order_by("pk")] == [one.card_metrics for one in streams]


def test_the_benchmark_has_a_case_for_every_module_with_raw_sql():
    server = ROOT / "dashboard" / "pooldeck_server"
    # These modules query the database's own state, or a schema that may be older than the models.
    exempt = re.compile(r"^core/|^site/backups/|/migrations/")
    paths = (path for path in server.rglob("*.py") if not exempt.search(path.relative_to(server).as_posix()))
    users = {
        str(path) for path in paths if re.search(r"raw_sql\.|import .*\brows\b|connection\.cursor\(", path.read_text())
    }
    replacements = [replacement for case in CASES for replacement in case.replacements]
    assert users == {module.__file__ for module, _, _ in replacements}
    assert [name for module, name, _ in replacements if not hasattr(module, name)] == []
