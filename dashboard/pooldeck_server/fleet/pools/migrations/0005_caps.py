import pooldeck_server.core.fields
from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('pools', '0004_enforced_limits'),
    ]

    operations = [
        migrations.AddField(
            model_name='pool',
            name='max_time_seconds',
            field=pooldeck_server.core.fields.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='pool',
            name='user_gpus',
            field=pooldeck_server.core.fields.PositiveIntegerField(null=True),
        ),
    ]
