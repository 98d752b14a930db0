"""/v1/realtime: a handler's `live` method on a WebSocket, in the form of OpenAI's Realtime API.

`route` admits a call and moves its messages, on the event loop. `call` runs the handler on a thread, where `dialogue`
translates between the two kinds of event.
"""
