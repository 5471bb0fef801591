import django.db.models.deletion
import pooldeck_server.core.fields
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='TerminalLogin',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('digest', pooldeck_server.core.fields.CharField(max_length=64, unique=True)),
                ('code', pooldeck_server.core.fields.CharField(db_index=True, max_length=9)),
                ('machine', pooldeck_server.core.fields.CharField(max_length=60)),
                ('address', pooldeck_server.core.fields.TextField()),
                ('expires_at', models.DateTimeField()),
                ('user', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='+', to=settings.AUTH_USER_MODEL)),
            ],
        ),
        migrations.CreateModel(
            name='Identity',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('issuer', pooldeck_server.core.fields.CharField(max_length=500)),
                ('subject', pooldeck_server.core.fields.CharField(max_length=255)),
                ('has_made_admin', models.BooleanField(default=False)),
                ('user', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='identities', to=settings.AUTH_USER_MODEL)),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('issuer', 'subject'), name='one_identity_per_subject')],
            },
        ),
    ]
