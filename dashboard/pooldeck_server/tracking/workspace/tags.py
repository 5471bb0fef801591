from django import template

from pooldeck_server.tracking.workspace import panels

register = template.Library()
register.filter("drawn", panels.svg_of)
