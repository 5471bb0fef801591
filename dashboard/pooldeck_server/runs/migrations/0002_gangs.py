import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


def carry_jobs_over(apps, _):
    """A job that has had its one attempt is now said to have ended."""
    jobs = apps.get_model("runs", "Job").objects
    jobs.update(place_at=models.F("created_at"), waiting_since=models.F("created_at"))
    jobs.filter(stage="placed").update(attempt_number=1)
    jobs.filter(stage="placed", tasks__cancel_requested=True).update(stage="stopping")
    jobs.filter(models.Q(stage="withdrawn") | models.Q(tasks__attempts__state="ended")).update(stage="ended")
    jobs.exclude(tasks__state="queued").update(waiting_reason="")


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0002_gangs"),
        ("runs", "0001_schema"),
    ]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="kept_others_waiting",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="attempt_number",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="culprit",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="runs.attempt"
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="gpu_type",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="grace_seconds",
            field=models.PositiveIntegerField(default=30),
        ),
        migrations.AddField(
            model_name="job",
            name="has_output",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="holding_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="is_sized",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="job",
            name="last_nodes",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="job",
            name="lease_seconds",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="master_address",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="master_port",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="mode",
            field=models.CharField(
                choices=[("cycle", "cycle"), ("interruptible", "interruptible"), ("dedicated", "dedicated")],
                default="dedicated",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="needs_output",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="nodes",
            field=models.PositiveIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="job",
            name="not_before",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="output_folder",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="output_path",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="place_at",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="job",
            name="priority",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="retries",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="retries_used",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="start_in",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="started_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="stop",
            field=models.CharField(
                blank=True,
                choices=[
                    ("interrupted", "Interrupted"),
                    ("gang_failed", "Failed"),
                    ("time_limit", "Time Limit"),
                    ("lease_expired", "Cut Off"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="stop_cause",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="job",
            name="time_limit_seconds",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="turn_used_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="waiting_since",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="run",
            name="warnings",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="task",
            name="rank",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="job",
            name="stage",
            field=models.CharField(
                choices=[("queued", "Queued"), ("placed", "Placed"), ("stopping", "Stopping"), ("ended", "Ended")],
                db_index=True,
                default="queued",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="kind",
            field=models.CharField(
                choices=[
                    ("command", "Command"),
                    ("benchmark", "Benchmark"),
                    ("experiment", "Experiment"),
                    ("script", "Script"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(fields=["node", "ended_at"], name="attempts_by_end"),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(
                condition=models.Q(("kept_others_waiting", True)), fields=["ended_at"], name="contested_attempts"
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="run_seconds",
            field=models.FloatField(default=0),
        ),
        migrations.RunPython(carry_jobs_over),
    ]
