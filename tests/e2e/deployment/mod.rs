//! These tests cover the dashboard, upgrades, and the files in `docker/` and `packaging/`. With no container engine,
//! those are checked by their own tools, and run as plain processes.

mod admin;
mod browser;
mod compose;
mod container;
mod dashboard;
mod image;
mod kubernetes;
mod monitoring;
mod released_binary;
mod service;
mod stored;
mod tools;
