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
        ('runs', '0013_alter_run_kind'),
        ('storage', '0003_uploads'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='Entry',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', pooldeck_server.core.fields.CharField(choices=[('model', 'model'), ('dataset', 'data set')], max_length=16)),
                ('name', pooldeck_server.core.fields.CharField(max_length=200)),
                ('description', pooldeck_server.core.fields.TextField(blank=True)),
                ('tags', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('last_number', pooldeck_server.core.fields.PositiveIntegerField(default=0)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('changed_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='entries', to='accounts.project')),
                ('readers', models.ManyToManyField(related_name='+', to='accounts.project')),
            ],
        ),
        migrations.CreateModel(
            name='AliasMove',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('alias', pooldeck_server.core.fields.CharField(max_length=100)),
                ('from_number', pooldeck_server.core.fields.PositiveIntegerField(null=True)),
                ('to_number', pooldeck_server.core.fields.PositiveIntegerField(null=True)),
                ('at', models.DateTimeField(default=django.utils.timezone.now)),
                ('user', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('entry', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='moves', to='registry.entry')),
            ],
        ),
        migrations.CreateModel(
            name='Version',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.UUIDField(default=uuid.uuid4, unique=True)),
                ('number', pooldeck_server.core.fields.PositiveIntegerField()),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('description', pooldeck_server.core.fields.TextField(blank=True)),
                ('tags', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('foreign', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('digest', pooldeck_server.core.fields.CharField(max_length=64)),
                ('manifest', models.BinaryField()),
                ('file_count', pooldeck_server.core.fields.PositiveIntegerField()),
                ('size_bytes', models.BigIntegerField()),
                ('is_file', models.BooleanField(default=False)),
                ('source', pooldeck_server.core.fields.TextField(blank=True)),
                ('run_number', models.BigIntegerField(null=True)),
                ('run_title', pooldeck_server.core.fields.TextField(blank=True)),
                ('params', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('metrics', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('commit', pooldeck_server.core.fields.TextField(blank=True)),
                ('code', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='code_of_versions', to='storage.blob')),
                ('creator', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('entry', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='versions', to='registry.entry')),
                ('inputs', models.ManyToManyField(related_name='outputs', to='registry.version')),
                ('lock', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='versions', to='environments.lock')),
                ('run', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='versions', to='runs.run')),
            ],
        ),
        migrations.CreateModel(
            name='Use',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('reference', pooldeck_server.core.fields.TextField()),
                ('run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='version_uses', to='runs.run')),
                ('version', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='uses', to='registry.version')),
            ],
        ),
        migrations.CreateModel(
            name='Content',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('blob', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='contents', to='storage.blob')),
                ('version', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='contents', to='registry.version')),
            ],
        ),
        migrations.CreateModel(
            name='Alias',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', pooldeck_server.core.fields.CharField(max_length=100)),
                ('entry', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='aliases', to='registry.entry')),
                ('version', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='aliases', to='registry.version')),
            ],
            options={
                'ordering': ['name'],
            },
        ),
        migrations.AddConstraint(
            model_name='entry',
            constraint=models.UniqueConstraint(fields=('project', 'kind', 'name'), name='one_entry_per_name'),
        ),
        migrations.AddConstraint(
            model_name='version',
            constraint=models.UniqueConstraint(fields=('entry', 'number'), name='one_version_per_number'),
        ),
        migrations.AddConstraint(
            model_name='use',
            constraint=models.UniqueConstraint(fields=('run', 'reference', 'version'), name='one_use'),
        ),
        migrations.AddConstraint(
            model_name='alias',
            constraint=models.UniqueConstraint(fields=('entry', 'name'), name='one_version_per_alias'),
        ),
    ]
