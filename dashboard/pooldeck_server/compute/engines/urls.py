from django.urls import path

from pooldeck.protocol import engines, login_agents
from pooldeck_server.compute.engines import api
from pooldeck_server.compute.engines.login_agents import api as login_api

API = [
    path(engines.ROUTE, api.visits),
    path(engines.CODE_ROUTE, api.code),
    path(login_agents.JOIN_ROUTE, login_api.join),
    path(login_agents.REPORT_ROUTE, login_api.report),
]
