"""A page that shows the store's calls: static files, and the small JSON API behind them."""
