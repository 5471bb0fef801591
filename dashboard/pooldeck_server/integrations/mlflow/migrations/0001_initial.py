import django.db.models.deletion
import django.utils.timezone
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0013_alter_run_kind'),
    ]

    operations = [
        migrations.CreateModel(
            name='Experiment',
            fields=[
                ('flow', models.OneToOneField(on_delete=django.db.models.deletion.PROTECT, primary_key=True, related_name='experiment', serialize=False, to='runs.flow')),
                ('tags', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('is_deleted', models.BooleanField(default=False)),
                ('changed_at', models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name='LoggedModel',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', pooldeck_server.core.fields.CharField(db_index=True, max_length=40)),
                ('name', pooldeck_server.core.fields.CharField(max_length=250)),
                ('details', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('flow', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='runs.flow')),
                ('run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='runs.run')),
            ],
        ),
        migrations.CreateModel(
            name='LatestPoint',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', pooldeck_server.core.fields.CharField(max_length=250)),
                ('step', models.BigIntegerField()),
                ('time_ms', models.BigIntegerField()),
                ('value', models.FloatField(null=True)),
                ('newest_ms', models.BigIntegerField()),
                ('is_overtaken', models.BooleanField(default=False)),
                ('run', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='runs.run')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('is_overtaken', True)), fields=['name'], name='overtaken_points')],
                'constraints': [models.UniqueConstraint(fields=('run', 'name'), name='one_latest_point')],
            },
        ),
        migrations.CreateModel(
            name='RunTag',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('key', pooldeck_server.core.fields.CharField(max_length=250)),
                ('value', pooldeck_server.core.fields.TextField(blank=True)),
                ('run', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='runs.run')),
            ],
            options={
                'indexes': [models.Index(fields=['key'], name='mlflow_tags_by_key')],
                'constraints': [models.UniqueConstraint(fields=('run', 'key'), name='one_mlflow_tag_per_key')],
            },
        ),
    ]
