import pooldeck_server.core.fields
from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('environments', '0003_jsonb'),
    ]

    operations = [
        migrations.AddField(
            model_name='lock',
            name='projects_digest',
            field=pooldeck_server.core.fields.CharField(blank=True, default='', max_length=20),
        ),
    ]
