from django import forms

from pooldeck.protocol import limits
from pooldeck_server.core.pages.editing import EditForm
from pooldeck_server.tracking.reports.actions import LINK_DAYS


class ReportForm(EditForm):
    title = forms.CharField(max_length=limits.TITLE_CHARS)
    text = forms.CharField(
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 24, "class": "source-text"}),
        help_text="Markdown. To add a chart or a table, choose “Add to report” in its menu.",
    )


class NewReportForm(forms.Form):
    title = forms.CharField(max_length=limits.TITLE_CHARS)
    project = forms.CharField()


class LinkForm(forms.Form):
    days = forms.IntegerField(min_value=1, max_value=LINK_DAYS)
