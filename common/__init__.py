"""Code that runs inside the endpoint, from handlerkit 0.2.0. A bundle carries what its handler imports."""
