from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0003_stock_columns'),
    ]

    operations = [
        migrations.AddField(
            model_name='project',
            name='allows_report_links',
            field=models.BooleanField(db_default=True, default=True),
        ),
    ]
