import django.db.models.deletion
import django.utils.timezone
import pooldeck_server.core.fields
import uuid
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('storage', '0003_uploads'),
        ('trackers', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Draft',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.UUIDField(default=uuid.uuid4, unique=True)),
                ('client_id', pooldeck_server.core.fields.CharField(db_index=True, max_length=128)),
                ('given', pooldeck_server.core.fields.VerbatimJSONField()),
                ('is_committed', models.BooleanField(default=False)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('client_run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='drafts', to='trackers.clientrun')),
            ],
        ),
        migrations.CreateModel(
            name='WaitingMedia',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', pooldeck_server.core.fields.CharField(max_length=8)),
                ('name', pooldeck_server.core.fields.CharField(max_length=1000)),
                ('step', models.BigIntegerField()),
                ('time', models.FloatField()),
                ('caption', pooldeck_server.core.fields.TextField(blank=True)),
                ('path', pooldeck_server.core.fields.TextField()),
                ('fallback_path', pooldeck_server.core.fields.TextField(blank=True)),
                ('client_run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='waiting_media', to='trackers.clientrun')),
            ],
        ),
        migrations.CreateModel(
            name='DraftFile',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('path', pooldeck_server.core.fields.CharField(blank=True, max_length=1000)),
                ('blob', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='draft_files', to='storage.blob')),
                ('draft', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='files', to='wandb.draft')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('draft', 'path'), name='one_draft_file_per_path')],
            },
        ),
    ]
