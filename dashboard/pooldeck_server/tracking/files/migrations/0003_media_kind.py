import pooldeck_server.core.fields
from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('artifacts', '0002_full_names'),
    ]

    operations = [
        migrations.AlterField(
            model_name='artifact',
            name='kind',
            field=pooldeck_server.core.fields.CharField(choices=[('file', 'File'), ('image', 'Image'), ('media', 'Media')], max_length=8),
        ),
    ]
