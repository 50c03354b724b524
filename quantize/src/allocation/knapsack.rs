//! Spends a budget of bytes where it removes the most error: a multiple-choice knapsack, solved greedily.

use qconv_kernels::DType;

/// The share of the budget that may stay unspent.
const SLACK: f64 = 0.01;

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub dtype: DType,
    pub bytes: u64,
    /// The expected harm, in any unit that adds up over tensors.
    pub cost: f64,
}

/// Picks one offer per tensor so that they take at most `budget` bytes, which must cover the smallest offers.
pub(crate) fn allocate(offers: &[Vec<Offer>], budget: u64) -> Vec<DType> {
    let smallest = |offers: &Vec<Offer>| {
        let order = |a: &&Offer, b: &&Offer| a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost));
        *offers.iter().min_by(order).expect("every tensor can be stored somehow")
    };
    let mut basket = Basket { offers, chosen: offers.iter().map(smallest).collect(), budget };
    while let Some((tensor, offer)) = basket.best_upgrade() {
        basket.chosen[tensor] = offer;
    }
    while basket.unspent() as f64 > SLACK * budget as f64
        && let Some(exchange) = basket.best_exchange()
    {
        exchange.into_iter().for_each(|(tensor, offer)| basket.chosen[tensor] = offer);
    }
    basket.chosen.iter().map(|offer| offer.dtype).collect()
}

struct Basket<'a> {
    offers: &'a [Vec<Offer>],
    chosen: Vec<Offer>,
    budget: u64,
}

/// Another offer for one tensor, and what taking it adds.
#[derive(Clone, Copy)]
struct Change {
    tensor: usize,
    offer: Offer,
    bytes: i128,
    cost: f64,
}

impl Basket<'_> {
    fn unspent(&self) -> i128 {
        i128::from(self.budget) - self.chosen.iter().map(|offer| i128::from(offer.bytes)).sum::<i128>()
    }

    fn changes(&self) -> impl Iterator<Item = Change> {
        self.offers.iter().zip(&self.chosen).enumerate().flat_map(|(tensor, (offers, now))| {
            offers.iter().map(move |&offer| {
                let bytes = i128::from(offer.bytes) - i128::from(now.bytes);
                Change { tensor, offer, bytes, cost: offer.cost - now.cost }
            })
        })
    }

    /// The affordable change that removes the most error per byte.
    fn best_upgrade(&self) -> Option<(usize, Offer)> {
        let unspent = self.unspent();
        let affordable = self.changes().filter(|change| (1..=unspent).contains(&change.bytes));
        let rate = |change: &Change| change.cost / change.bytes as f64;
        let best = affordable.min_by(|a, b| rate(a).total_cmp(&rate(b)).then(a.bytes.cmp(&b.bytes)))?;
        Some((best.tensor, best.offer))
    }

    /// Where no single step fits, one tensor can grow as another shrinks: the cheapest such pair that uses up the
    /// budget, or else the one that comes closest.
    fn best_exchange(&self) -> Option<[(usize, Offer); 2]> {
        let unspent = self.unspent();
        let enough = unspent - (SLACK * self.budget as f64) as i128;
        let (growing, shrinking): (Vec<_>, Vec<_>) = self.changes().partition(|change| change.bytes > 0);
        let pairs = growing.iter().flat_map(|a| shrinking.iter().map(move |b| (a, b)));
        let (_, _, a, b) = pairs
            .filter(|(a, b)| a.tensor != b.tensor && (1..=unspent).contains(&(a.bytes + b.bytes)))
            .map(|(a, b)| ((a.bytes + b.bytes).min(enough), a.cost + b.cost, a, b))
            .min_by(|x, y| y.0.cmp(&x.0).then(x.1.total_cmp(&y.1)))?;
        Some([(a.tensor, a.offer), (b.tensor, b.offer)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn made() -> Vec<DType> {
        DType::made().collect()
    }

    fn offers(random: &mut fastrand::Rng, tensors: usize, types: &[DType]) -> Vec<Vec<Offer>> {
        let tensor = |_| {
            let rows = random.u64(1..9);
            let weight = 100f64.powf(random.f64());
            let offer = |&dtype: &DType| {
                let cost = weight * rows as f64 * 0.25f64.powf(dtype.bits_per_weight());
                Offer { dtype, bytes: rows * dtype.row_bytes(256) as u64, cost }
            };
            types.iter().map(offer).collect()
        };
        (0..tensors).map(tensor).collect()
    }

    fn totals(offers: &[Vec<Offer>], types: &[DType]) -> (u64, f64) {
        let chosen = offers.iter().zip(types).flat_map(|(all, &dtype)| all.iter().find(|offer| offer.dtype == dtype));
        chosen.fold((0, 0.0), |(bytes, cost), offer| (bytes + offer.bytes, cost + offer.cost))
    }

    #[test]
    fn lands_within_a_hundredth_of_any_budget() {
        let mut random = fastrand::Rng::with_seed(3);
        for types in [&made()[1..], &[DType::Bf16, DType::Q8_0, DType::Q5_0, DType::Iq4Nl]] {
            for _ in 0..60 {
                let offers = offers(&mut random, 24, types);
                let (least, most) = (totals(&offers, &[types[types.len() - 1]; 24]), totals(&offers, &[types[0]; 24]));
                let budget = random.u64(least.0..=most.0 * 98 / 100);
                let (bytes, _) = totals(&offers, &allocate(&offers, budget));
                assert!(bytes <= budget && bytes as f64 >= 0.99 * budget as f64, "{bytes} of {budget}");
            }
        }
    }

    #[test]
    fn beats_one_type_for_all_at_its_size() {
        let mut random = fastrand::Rng::with_seed(4);
        for dtype in [DType::Q3K, DType::Q4K, DType::Q5K] {
            let offers = offers(&mut random, 60, &made()[1..]);
            let (budget, uniform) = totals(&offers, &[dtype; 60]);
            assert!(totals(&offers, &allocate(&offers, budget)).1 < 0.8 * uniform);
        }
    }
}
