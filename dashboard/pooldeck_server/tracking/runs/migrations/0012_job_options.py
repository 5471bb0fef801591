import django.db.models.deletion
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0011_slurm_job'),
    ]

    operations = [
        migrations.AddField(
            model_name='job',
            name='resumes',
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name='job',
            name='variables',
            field=pooldeck_server.core.fields.VerbatimJSONField(default=dict),
        ),
        migrations.AlterField(
            model_name='run',
            name='kind',
            field=pooldeck_server.core.fields.CharField(choices=[('command', 'Command'), ('benchmark', 'Benchmark'), ('experiment', 'Experiment'), ('script', 'Script'), ('metaflow', 'Metaflow'), ('notebook', 'Notebook')], max_length=16),
        ),
        migrations.CreateModel(
            name='Hold',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('uuid', models.UUIDField(unique=True)),
                ('after', pooldeck_server.core.fields.JSONField(default=list)),
                ('max_running', pooldeck_server.core.fields.PositiveIntegerField(null=True)),
                ('watched', models.ManyToManyField(related_name='+', to='runs.run')),
            ],
        ),
        migrations.AddField(
            model_name='job',
            name='hold',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='jobs', to='runs.hold'),
        ),
    ]
