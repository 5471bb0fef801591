import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0001_schema"),
        ("pools", "0001_schema"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="address",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="node",
            name="cordon",
            field=models.CharField(
                blank=True, choices=[("cordoned", "Cordoned"), ("draining", "Draining")], max_length=16
            ),
        ),
        migrations.AddField(
            model_name="node",
            name="cordon_reason",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="node",
            name="heard_since",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="node",
            name="home",
            field=models.TextField(blank=True),
        ),
        migrations.AddField(
            model_name="node",
            name="interfaces",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="pool",
            name="cycle_seconds",
            field=models.PositiveIntegerField(default=90),
        ),
        migrations.AddField(
            model_name="pool",
            name="cycle_share_percent",
            field=models.PositiveIntegerField(default=50),
        ),
        migrations.AddField(
            model_name="pool",
            name="dedicated_gpus",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="pool",
            name="lease_seconds",
            field=models.PositiveIntegerField(default=600),
        ),
        migrations.AddField(
            model_name="pool",
            name="period_seconds",
            field=models.PositiveIntegerField(default=7200),
        ),
        migrations.CreateModel(
            name="Quota",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("gpus", models.PositiveIntegerField()),
                (
                    "pool",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="quotas", to="pools.pool"
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="quotas", to="accounts.project"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("pool", "project"), name="one_quota_per_project")],
            },
        ),
    ]
