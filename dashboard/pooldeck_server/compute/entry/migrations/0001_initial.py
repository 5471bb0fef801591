import django.db.models.deletion
import pooldeck_server.core.fields
import uuid
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0012_job_options'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='StackDump',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('created_at', models.DateTimeField()),
                ('is_complete', models.BooleanField(default=False)),
                ('summary', pooldeck_server.core.fields.TextField(blank=True)),
                ('run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='stack_dumps', to='runs.run')),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
            ],
        ),
        migrations.CreateModel(
            name='Entry',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.UUIDField(default=uuid.uuid4, unique=True)),
                ('kind', pooldeck_server.core.fields.CharField(choices=[('exec', 'exec'), ('shell', 'shell'), ('forward', 'forward'), ('notebook', 'notebook'), ('stacks', 'stacks')], max_length=16)),
                ('command', pooldeck_server.core.fields.VerbatimJSONField(default=list)),
                ('port', pooldeck_server.core.fields.PositiveIntegerField(null=True)),
                ('request', pooldeck_server.core.fields.VerbatimJSONField(null=True)),
                ('created_at', models.DateTimeField()),
                ('is_awaited', models.BooleanField(default=False)),
                ('opened_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('stacks', pooldeck_server.core.fields.VerbatimJSONField(null=True)),
                ('attempt', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='runs.attempt')),
                ('run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='entries', to='runs.run')),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to=settings.AUTH_USER_MODEL)),
                ('dump', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='entries', to='entry.stackdump')),
            ],
            options={
                'verbose_name_plural': 'entries',
                'indexes': [models.Index(condition=models.Q(('is_awaited', True)), fields=['created_at'], name='awaited_entries')],
            },
        ),
    ]
