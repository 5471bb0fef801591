import django.db.models.deletion
import django.utils.timezone
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0013_alter_run_kind'),
    ]

    operations = [
        migrations.CreateModel(
            name='ClientRun',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('tracker', pooldeck_server.core.fields.CharField(choices=[('wandb', 'W&B'), ('mlflow', 'MLflow')], max_length=8)),
                ('key', pooldeck_server.core.fields.CharField(max_length=128)),
                ('has_joined', models.BooleanField(default=False)),
                ('is_in_task', models.BooleanField(default=False)),
                ('is_deleted', models.BooleanField(default=False)),
                ('state', pooldeck_server.core.fields.VerbatimJSONField(default=dict)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('heard_at', models.DateTimeField(null=True)),
                ('attempt', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='runs.attempt')),
                ('flow', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='runs.flow')),
                ('run', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='client_runs', to='runs.run')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('heard_at__isnull', False)), fields=['heard_at'], name='live_clients')],
                'constraints': [models.UniqueConstraint(fields=('key', 'tracker', 'flow'), name='one_client_run_per_key')],
            },
        ),
    ]
