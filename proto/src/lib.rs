//! The gRPC contracts, generated from `tailrace/v1/*.proto`.

tonic::include_proto!("tailrace.v1");

/// For gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptors");
