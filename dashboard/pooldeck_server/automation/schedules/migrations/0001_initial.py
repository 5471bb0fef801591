import django.db.models.deletion
import django.utils.timezone
import pooldeck_server.core.fields
import uuid
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0004_report_links'),
        ('environments', '0004_lock_projects_digest'),
        ('registry', '0001_initial'),
        ('runs', '0013_alter_run_kind'),
        ('storage', '0003_uploads'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Schedule',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', pooldeck_server.core.fields.CharField(max_length=200)),
                ('cron', pooldeck_server.core.fields.TextField(blank=True)),
                ('timezone', pooldeck_server.core.fields.TextField(default='UTC')),
                ('after_flows', pooldeck_server.core.fields.JSONField(default=list)),
                ('alias', pooldeck_server.core.fields.TextField(blank=True)),
                ('overlap', pooldeck_server.core.fields.CharField(choices=[('skip', 'Skip'), ('wait', 'Wait'), ('allow', 'Allow')], max_length=8)),
                ('is_paused', models.BooleanField(default=False)),
                ('next_at', models.DateTimeField(null=True)),
                ('job', pooldeck_server.core.fields.VerbatimJSONField()),
                ('sweep', pooldeck_server.core.fields.VerbatimJSONField(null=True)),
                ('code', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='schedules', to='storage.blob')),
                ('entry', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='registry.entry')),
                ('lock', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='schedules', to='environments.lock')),
                ('owner', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='schedules', to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='Tick',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.UUIDField(default=uuid.uuid4)),
                ('at', models.DateTimeField(default=django.utils.timezone.now)),
                ('cause', pooldeck_server.core.fields.TextField()),
                ('flow', pooldeck_server.core.fields.TextField(blank=True)),
                ('chain', pooldeck_server.core.fields.JSONField(default=list)),
                ('outcome', pooldeck_server.core.fields.CharField(choices=[('waiting', 'Waiting'), ('started', 'Started'), ('skipped', 'Skipped'), ('failed', 'Failed')], default='waiting', max_length=8)),
                ('detail', pooldeck_server.core.fields.TextField(blank=True)),
                ('run', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='runs.run')),
                ('schedule', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='ticks', to='schedules.schedule')),
            ],
        ),
        migrations.AddConstraint(
            model_name='schedule',
            constraint=models.UniqueConstraint(fields=('project', 'name'), name='one_schedule_per_name'),
        ),
    ]
