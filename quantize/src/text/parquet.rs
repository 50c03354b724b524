//! Reads the rows of a Parquet file as JSON Lines, a page at a time.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, Once};

use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::reader::TreeBuilder;
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type};
use qconv_error::{Error, Result, bail, ensure, error};
use serde_json::Value;

use super::files::Amount;
use super::records;
use crate::tensors::spread;

/// Rows that are decoded at once. Each may be a whole book.
const BATCH_ROWS: usize = 32;
/// Datasets are often sorted by topic or source, so a sample comes from at least this many places.
const FEWEST_GROUPS: usize = 16;

/// By its name, or by the mark at its start and the first page's header. A pipe is not looked into.
pub(super) fn is_parquet(path: &Path) -> bool {
    let mut start = [0; 5];
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("parquet"))
        || path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"PAR1\x15"
}

/// Enough rows for `amount`, or else all of them in order.
pub(super) fn read(path: &Path, amount: Amount) -> Result<String> {
    let name = path.display();
    let file = File::open(path)
        .map_err(|error| error!("cannot read `{name}`: {error}", hint = "give the path of a Parquet file"))?;
    let read = without_panics(|| Table::open(file)?.sample(amount));
    read.unwrap_or_else(|| bail!("its pages do not agree with each other")).map_err(|cause| {
        match cause.downcast::<Error>() {
            Ok(error) if error.hint.is_some() => error.context(format_args!("`{name}`")).into(),
            cause => {
                let cause = cause.map_or_else(|cause| cause.to_string(), |error| error.message);
                // The library quotes whole values.
                let cause: String = cause.trim_start_matches("Parquet error: ").chars().take(200).collect();
                let hint = "fetch it again if it is damaged, or save it with Snappy, zstd or gzip compression";
                error!("`{name}` cannot be read as Parquet: {cause}", hint = hint).into()
            }
        }
    })
}

/// The library's row reader asserts what a damaged file can break. `None` if it did, and then nothing is printed.
fn without_panics<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                usual(panic);
            }
        }));
    });
    IS_EXPECTED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work)).ok();
    IS_EXPECTED.set(false);
    result
}

struct Table {
    file: SerializedFileReader<File>,
    /// Only those that a record can have, so that images and embeddings are never read.
    columns: SchemaDescPtr,
}

#[derive(Default)]
struct Lines {
    text: String,
    count: usize,
}

impl Table {
    fn open(file: File) -> Result<Self> {
        let file = SerializedFileReader::new(file)?;
        let schema = file.metadata().file_metadata().schema();
        let known: Vec<_> =
            schema.get_fields().iter().filter(|field| records::is_field(field.name())).cloned().collect();
        if known.is_empty() {
            let names = records::quoted(schema.get_fields().iter().map(|field| field.name()));
            bail!("a record with {names} is of no known kind", hint = records::HINT);
        }
        let columns = Type::group_type_builder(schema.name()).with_fields(known).build()?;
        Ok(Self { columns: Arc::new(SchemaDescriptor::new(Arc::new(columns))), file })
    }

    fn sample(&self, amount: Amount) -> Result<String> {
        let groups = self.file.num_row_groups();
        if amount.is_spread {
            let lines = self.take(&Vec::from_iter(spread(self.groups_for(amount.bytes), groups)), |done, all| {
                Amount { bytes: amount.bytes.div_ceil(all).saturating_mul(done), ..amount }
            })?;
            if amount.is_met(&lines.text, lines.count) {
                return Ok(lines.text);
            }
        }
        Ok(self.take(&Vec::from_iter(0..groups), |_, _| amount)?.text)
    }

    /// How many row groups hold twice as many bytes, by the file's own account.
    fn groups_for(&self, bytes: usize) -> usize {
        let groups = self.file.metadata().row_groups();
        let chunks = groups.iter().flat_map(|group| group.columns());
        let known = chunks.filter(|chunk| is_known(chunk));
        let total: f64 = known.map(|chunk| chunk.uncompressed_size() as f64).sum();
        ((2.0 * bytes as f64 / total * groups.len() as f64).ceil() as usize).max(FEWEST_GROUPS)
    }

    /// The first rows of each group. `goal` says how much is wanted once so many of all the groups are done.
    fn take(&self, groups: &[usize], goal: impl Fn(usize, usize) -> Amount) -> Result<Lines> {
        let mut lines = Lines::default();
        for (done, &index) in (1..).zip(groups) {
            let goal = goal(done, groups.len());
            if goal.is_met(&lines.text, lines.count) {
                continue;
            }
            let group = self.file.get_row_group(index)?;
            check_dictionaries(&*group)?;
            let rows = TreeBuilder::new().with_batch_size(BATCH_ROWS).as_iter(self.columns.clone(), &*group)?;
            for (number, row) in rows.enumerate() {
                lines.add(object(&row?)?).map_err(|cause| {
                    let before: i64 = self.file.metadata().row_groups()[..index].iter().map(|it| it.num_rows()).sum();
                    error!("row {}: {cause}", before + number as i64 + 1, hint = records::HINT)
                })?;
                if goal.is_met(&lines.text, lines.count) {
                    break;
                }
            }
        }
        Ok(lines)
    }
}

fn is_known(chunk: &ColumnChunkMetaData) -> bool {
    chunk.column_path().parts().first().is_some_and(|name| records::is_field(name))
}

/// The library makes room for as many entries as a dictionary claims, which a damaged one could make gigabytes.
fn check_dictionaries(group: &dyn RowGroupReader) -> Result<()> {
    for (index, _) in group.metadata().columns().iter().enumerate().filter(|(_, chunk)| is_known(chunk)) {
        if let Some(Page::DictionaryPage { buf, num_values, .. }) =
            group.get_column_page_reader(index)?.get_next_page()?
        {
            ensure!(num_values as usize <= 8 * buf.len(), "a dictionary has more entries than bits");
        }
    }
    Ok(())
}

impl Lines {
    /// A row of nothing but nulls is skipped, like a blank line.
    fn add(&mut self, record: Value) -> Result<()> {
        if record.as_object().is_some_and(|fields| !fields.is_empty()) {
            self.text += &format!("{record}\n");
            self.count += 1;
            records::document(record)?;
        }
        Ok(())
    }
}

/// Without its nulls: a column of structs has every field that any of its rows has.
fn object(row: &Row) -> Result<Value> {
    let fields = row.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
    fields.map(|(name, field)| Ok((name.clone(), json(field)?))).collect()
}

fn json(field: &Field) -> Result<Value> {
    Ok(match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => bytes.as_utf8()?.into(),
        Field::Group(row) => object(row)?,
        Field::ListInternal(list) => list.elements().iter().map(json).collect::<Result<_>>()?,
        Field::MapInternal(map) => {
            let key = |key: Value| key.as_str().map_or_else(|| key.to_string(), String::from);
            map.entries().iter().map(|(name, value)| Ok((key(json(name)?), json(value)?))).collect::<Result<_>>()?
        }
        // Numbers and truth values print as JSON, and dates as text.
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    })
}

#[cfg(test)]
mod tests {
    use parquet::basic::Compression;
    use parquet::data_type::{ByteArray, ByteArrayType};
    use parquet::file::properties::WriterProperties;
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    use super::*;

    /// A file whose rows say which group and row they are.
    fn written(groups: usize, rows: usize, compression: Compression) -> Vec<u8> {
        let schema = parse_message_type("message table { optional binary text (UTF8); }").unwrap();
        let properties = WriterProperties::builder().set_compression(compression).build();
        let mut writer = SerializedFileWriter::new(Vec::new(), schema.into(), properties.into()).unwrap();
        for group in 0..groups {
            let texts: Vec<ByteArray> = (0..rows).map(|row| format!("{group:03} {row:03}").as_str().into()).collect();
            let mut group = writer.next_row_group().unwrap();
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&texts, Some(&vec![1; rows]), None).unwrap();
            column.close().unwrap();
            group.close().unwrap();
        }
        writer.into_inner().unwrap()
    }

    fn texts(bytes: &[u8], amount: Amount) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        Ok(read(file.path(), amount)?.lines().map(|line| line.chars().skip(9).take(7).collect()).collect())
    }

    #[test]
    fn only_the_rows_that_are_needed_are_read() {
        const LINE: usize = r#"{"text":"000 000"} "#.len();
        let rows = |count, is_spread| Amount { bytes: count * LINE, records: 0, is_spread };
        let mut bytes = written(64, 50, Compression::ZSTD(Default::default()));
        let all = texts(&bytes, rows(9999, true)).unwrap();
        assert!(all.len() == 64 * 50 && all.is_sorted());
        assert_eq!(texts(&bytes, rows(60, false)).unwrap(), all[..60]);

        // The first group is not in a sample, so damage to it goes unseen.
        bytes[4..100].fill(0xff);
        let expected = (0..32).map(|index| format!("{:03} {:03}", index / 2 * 4 + 2, index % 2));
        assert_eq!(texts(&bytes, rows(32, true)).unwrap(), Vec::from_iter(expected));
        assert!(texts(&bytes, rows(32, false)).is_err());
    }

    #[test]
    fn damage_is_an_error_with_a_hint() {
        let amount = Amount { bytes: usize::MAX, records: 0, is_spread: false };
        let mut random = fastrand::Rng::with_seed(20);
        for compression in [Compression::UNCOMPRESSED, Compression::SNAPPY] {
            let whole = written(2, 10, compression);
            let mut refused = 0;
            for _ in 0..1000 {
                let mut bytes = whole.clone();
                bytes[random.usize(..whole.len())] = random.u8(..);
                if let Err(error) = texts(&bytes, amount) {
                    assert!(error.to_string().contains("\nhint: "), "{error}");
                    refused += 1;
                }
                assert!(texts(&whole[..random.usize(..whole.len())], amount).is_err());
            }
            assert!(refused > 100, "{refused}");
        }
    }
}
