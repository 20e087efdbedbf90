"""Charges the orders that shop_django.py and shop_fastapi.py take.

export SHOP_DATABASE=shop.db  # or a postgresql:// URL
trio-ambient run docs/examples/shop_worker.py
"""

import os

import trio_ambient as ta


async def charge(trigger):
    order = trigger.payload
    if order["item"] == "caviar":
        raise ta.FailRun("the card was declined", retry=False)
    return f"charged order {order['id']} for {order['item']}"


app = ta.AmbientAgent.from_handler(charge, store=os.environ["SHOP_DATABASE"], name="orders")
