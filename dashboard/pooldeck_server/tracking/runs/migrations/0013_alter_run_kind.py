import pooldeck_server.core.fields
from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0012_job_options'),
    ]

    operations = [
        migrations.AlterField(
            model_name='run',
            name='kind',
            field=pooldeck_server.core.fields.CharField(choices=[('command', 'Command'), ('benchmark', 'Benchmark'), ('experiment', 'Experiment'), ('script', 'Script'), ('metaflow', 'Metaflow'), ('notebook', 'Notebook'), ('sweep', 'Sweep')], max_length=16),
        ),
    ]
