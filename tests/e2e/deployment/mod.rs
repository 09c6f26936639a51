//! The files in `docker/`, without a container engine: checked by their own tools, and run as plain processes.

mod admin;
mod compose;
mod container;
mod image;
mod kubernetes;
mod monitoring;
mod tools;
