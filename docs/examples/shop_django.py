"""A Django view that saves an order and submits its run in one transaction.

export SHOP_DATABASE=shop.db  # or a postgresql:// URL
python docs/examples/shop_django.py runserver
curl -d item=tea localhost:8000/orders
"""

import os

import django
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connection, models, transaction
from django.http import JsonResponse
from django.urls import path

from trio_ambient.client import Client

LOCATION = os.environ["SHOP_DATABASE"]
IN_STOCK = {"tea", "caviar"}

if LOCATION.startswith("postgresql://"):
    from psycopg.conninfo import conninfo_to_dict

    options = conninfo_to_dict(LOCATION)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
else:
    # Without it, a transaction that reads first fails if a worker commits before it writes.
    options = {"transaction_mode": "IMMEDIATE"}
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": LOCATION}
settings.configure(
    DATABASES={"default": database | {"OPTIONS": options}},
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["localhost", "127.0.0.1"],
)
django.setup()

client = Client(LOCATION)


class Order(models.Model):
    item = models.TextField()

    class Meta:
        app_label = "shop"


def place_order(request):
    with transaction.atomic():
        order = Order.objects.create(item=request.POST["item"])
        run = client.submit("orders", {"id": order.pk, "item": order.item}, connection=connection)
        if order.item not in IN_STOCK:
            transaction.set_rollback(True)  # so there is no order, and nobody is charged
            return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"run": run}, status=202)


urlpatterns = [path("orders", place_order)]

if __name__ == "__main__":
    if Order._meta.db_table not in connection.introspection.table_names():
        with connection.schema_editor() as editor:  # a project has migrations for this
            editor.create_model(Order)
    execute_from_command_line()
