//! A file's name tells which pipeline wrote it for which table, so that orphans can be removed safely.

use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

/// Names files so that a pipeline can tell its own of one table, even in a folder that tables share. They look like
/// Java's, since some catalogs take no others.
#[derive(Clone)]
pub struct FileNames {
    pub series: String,
}

impl FileNames {
    fn start(&self, table: Uuid) -> String {
        let digest = format!("{:016x}", xxh3_64(format!("{}{table}", self.series).as_bytes()));
        format!("{}-{}", &digest[..8], &digest[8..12])
    }

    pub fn unique(&self, table: Uuid) -> String {
        let start = self.start(table);
        format!("{start}{}", &Uuid::new_v4().to_string()[start.len()..])
    }

    pub fn parquet(&self, table: Uuid, folder: &str, suffix: &str) -> String {
        format!("{folder}/{}{suffix}.parquet", self.unique(table))
    }

    pub fn is_ours(&self, table: Uuid) -> impl Fn(&str) -> bool + use<> {
        let start = self.start(table);
        move |file_name| file_name.contains(&start)
    }
}
