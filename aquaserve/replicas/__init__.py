"""Several engines behind one address, on Ray Serve: client → gateway → router → replica, which holds the usual app."""
