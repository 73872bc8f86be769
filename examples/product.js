// What search shows of a product. False takes it out of the index.
module.exports = (product) => !product.hidden && { name: product.name, price: product.cents / 100 };
