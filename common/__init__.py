"""Code that runs inside the endpoint. A bundle carries the modules that its handler imports."""
