"""Many jobs from several users, under random kills, reboots, a hung driver and a frozen engine, and then an audit."""
