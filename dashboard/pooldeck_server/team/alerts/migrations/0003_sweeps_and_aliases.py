import pooldeck_server.core.fields
from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('alerts', '0002_jsonb'),
    ]

    operations = [
        migrations.AddField(
            model_name='alert',
            name='event',
            field=pooldeck_server.core.fields.JSONField(null=True),
        ),
        migrations.AlterField(
            model_name='alert',
            name='kind',
            field=pooldeck_server.core.fields.CharField(choices=[('run_failed', 'Run failed'), ('run_lost', 'Run lost'), ('nan_loss', 'NaN loss'), ('idle_gpus', 'Idle GPUs'), ('node_unhealthy', 'Node unhealthy'), ('alias_moved', 'Alias moved'), ('script_alert', "Script's own alert")], max_length=16),
        ),
    ]
