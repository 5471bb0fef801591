import django.db.models.deletion
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0004_report_links'),
    ]

    operations = [
        migrations.AddField(
            model_name='membership',
            name='given_by',
            field=pooldeck_server.core.fields.TextField(blank=True, db_default='', editable=False),
        ),
        migrations.AddField(
            model_name='token',
            name='is_read_only',
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name='token',
            name='project',
            field=models.ForeignKey(blank=True, null=True, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.project'),
        ),
        migrations.AddField(
            model_name='user',
            name='is_service',
            field=models.BooleanField(db_default=False, default=False, help_text='It has tokens, and never signs in.'),
        ),
    ]
