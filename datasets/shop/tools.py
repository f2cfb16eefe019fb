"""Example tools for the shop sample. They return made-up results: put your own code in their place."""


def product_return(item: str) -> str:
    """Start a return."""
    return f"Return RT-2291 is open for the {item}. A prepaid label has been emailed."


def order_status(order_id: str | None = None, item: str | None = None) -> str:
    """Find a parcel, by its order number or by what is in it."""
    order = f"Order {order_id}" if order_id else f"Order 55871 ({item or 'your most recent'})"
    return f"{order} left the depot today and arrives on Thursday."


def contact_an_agent() -> str:
    """Book a call with a person."""
    return "An agent will call within 15 minutes."


def cancel_order(order_id: str) -> str:
    """Stop an order."""
    return f"Order {order_id} is cancelled. The refund takes 3 working days."


def stock_check(product: str) -> str:
    """Count what is in stock."""
    return f"We have 12 in stock: {product}."


def discounts() -> str:
    """List current offers."""
    return "The code SPRING10 takes 10% off until Sunday."
