import django.db.models.deletion
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0013_alter_run_kind'),
    ]

    operations = [
        migrations.CreateModel(
            name='Sweep',
            fields=[
                ('run', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='sweep', serialize=False, to='runs.run')),
                ('given', pooldeck_server.core.fields.VerbatimJSONField()),
                ('job', pooldeck_server.core.fields.VerbatimJSONField()),
                ('seed', pooldeck_server.core.fields.PositiveIntegerField()),
                ('max_parallel', pooldeck_server.core.fields.PositiveIntegerField()),
                ('max_trials', pooldeck_server.core.fields.PositiveIntegerField(null=True)),
                ('gpu_hours', models.FloatField(null=True)),
                ('is_paused', models.BooleanField(default=False)),
                ('reason', pooldeck_server.core.fields.TextField(blank=True)),
                ('trial_count', pooldeck_server.core.fields.PositiveIntegerField(default=0)),
                ('judged_from', pooldeck_server.core.fields.PositiveIntegerField(default=0)),
                ('importances', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name='Trial',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', pooldeck_server.core.fields.PositiveIntegerField()),
                ('params', pooldeck_server.core.fields.VerbatimJSONField()),
                ('drawn', pooldeck_server.core.fields.VerbatimJSONField()),
                ('outcome', pooldeck_server.core.fields.CharField(blank=True, choices=[('completed', 'completed'), ('pruned', 'pruned'), ('failed', 'failed'), ('cancelled', 'cancelled')], max_length=16)),
                ('detail', pooldeck_server.core.fields.TextField(blank=True)),
                ('value', models.FloatField(null=True)),
                ('rung_count', pooldeck_server.core.fields.PositiveIntegerField(default=0)),
                ('pruner_notes', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('ended_at', models.DateTimeField(null=True)),
                ('seconds', models.FloatField(default=0)),
                ('gpu_seconds', models.FloatField(default=0)),
                ('run', models.OneToOneField(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='runs.run')),
                ('sweep', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='trials', to='sweeps.sweep')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('ended_at', None)), fields=['sweep'], name='open_trials')],
                'constraints': [models.UniqueConstraint(fields=('sweep', 'number'), name='one_trial_per_number')],
            },
        ),
    ]
