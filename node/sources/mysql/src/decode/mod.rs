//! This module reads MySQL's binary forms into the change model. No input, however damaged, may panic or swell here.

mod charset;
mod charset_registry;
mod decimal;
#[cfg(test)]
mod fuzz;
mod json_diff;
mod jsonb;
mod mariadb;
mod reader;
mod row;
mod table_map;
mod temporal;

pub use charset::Charset;
pub use charset_registry::CharsetRegistry;
pub use decimal::normalize as normalize_decimal;
pub use jsonb::compact as compact_json;
pub use mariadb::inflate;
pub use reader::{Malformed, Parsed, Reader};
pub use row::{Image, RowPlan};
pub use table_map::{TableMap, read_name};
