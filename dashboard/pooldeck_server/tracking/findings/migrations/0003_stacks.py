import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('findings', '0002_jsonb'),
    ]

    operations = [
        migrations.AddField(
            model_name='finding',
            name='stack_dump',
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='finding',
            name='stacks',
            field=pooldeck_server.core.fields.TextField(blank=True, default=''),
        ),
    ]
