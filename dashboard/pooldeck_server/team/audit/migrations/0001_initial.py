import django.utils.timezone
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
    ]

    operations = [
        migrations.CreateModel(
            name='Event',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ('actor', pooldeck_server.core.fields.CharField(blank=True, db_index=True, max_length=150)),
                ('kind', pooldeck_server.core.fields.CharField(choices=[('sign-in', 'Sign-ins'), ('rights', 'Users, roles and tokens'), ('secret', 'Secrets'), ('pool', 'Pools and nodes'), ('alias', 'Aliases'), ('deletion', 'Deletions')], db_index=True, max_length=16)),
                ('project', pooldeck_server.core.fields.TextField(blank=True)),
                ('text', pooldeck_server.core.fields.TextField()),
            ],
        ),
    ]
