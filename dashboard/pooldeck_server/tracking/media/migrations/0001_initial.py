import django.db.models.deletion
import pooldeck_server.core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0012_job_options'),
    ]

    operations = [
        migrations.CreateModel(
            name='MediaSeries',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', pooldeck_server.core.fields.CharField(max_length=1000)),
                ('kind', pooldeck_server.core.fields.CharField(max_length=32)),
                ('count', models.BigIntegerField(default=0)),
                ('last_step', models.BigIntegerField()),
                ('run', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='media_series', to='runs.run')),
            ],
        ),
        migrations.CreateModel(
            name='Item',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('step', models.BigIntegerField()),
                ('logged_at', models.DateTimeField()),
                ('content', models.BinaryField()),
                ('series', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='items', to='media.mediaseries')),
            ],
        ),
        migrations.AddConstraint(
            model_name='mediaseries',
            constraint=models.UniqueConstraint(fields=('run', 'name', 'kind'), name='one_media_series'),
        ),
        migrations.AddIndex(
            model_name='item',
            index=models.Index(fields=['series', 'step', 'id'], name='media_by_step'),
        ),
    ]
